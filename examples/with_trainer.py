"""Fine-tunes a pretrained model with Hugging Face's Trainer:

zeroband run examples/with_trainer.py --lora --out 'runs/{island}'
"""

import argparse
import inspect

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

CONTEXT = 32

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--lora", action="store_true")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--out", required=True)
parser.add_argument("--resume", help="a checkpoint folder that the Trainer has saved")
arguments = parser.parse_args()

dist.init_process_group(backend="zeroband")
settings = TrainingArguments(
    arguments.out,
    max_steps=arguments.steps,
    save_steps=arguments.steps // 2,
    per_device_train_batch_size=2,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
)

model = AutoModelForCausalLM.from_pretrained(arguments.model)
if arguments.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

tokens = AutoTokenizer.from_pretrained(arguments.model)(inspect.getsource(argparse)).input_ids
windows = torch.tensor(tokens).unfold(0, CONTEXT, CONTEXT)
rows = [{"input_ids": window, "labels": window} for window in windows]
trainer = Trainer(model, settings, train_dataset=rows[16:], eval_dataset=rows[:16])
trainer.train(arguments.resume)
loss = trainer.evaluate()["eval_loss"]
if dist.get_rank() == 0:
    print(f"validation loss {loss:.6f}")
dist.destroy_process_group()
