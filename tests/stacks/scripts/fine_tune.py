"""A stock fine-tuning of a pretrained model, on the text of Python's own argparse."""

import argparse
import inspect
import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

MODEL = "distilbert/distilgpt2"
CONTEXT = 32
HELD_OUT = 16


def windows():
    tokens = AutoTokenizer.from_pretrained(MODEL)(inspect.getsource(argparse)).input_ids
    return torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)


if __name__ == "__main__":
    settings = TrainingArguments(
        "out",
        max_steps=10_000,
        save_steps=25,
        save_total_limit=1,
        per_device_train_batch_size=1,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    rows = [{"input_ids": each, "labels": each} for each in windows()[HELD_OUT:]]
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    trainer = Trainer(model, settings, train_dataset=rows)
    os.makedirs("out", exist_ok=True)
    try:
        trainer.train(get_last_checkpoint("out"))
    finally:
        torch.save(model.state_dict(), f"weights-{settings.process_index}.pt")
