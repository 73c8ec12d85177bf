"""Hugging Face's Trainer, or TRL's SFTTrainer with LoRA on a stream."""

import sys

import tiny
import transformers
from transformers.trainer_utils import get_last_checkpoint

variant, out = sys.argv[1:]
options = {
    "output_dir": out,
    "max_steps": tiny.STEPS,
    "save_steps": tiny.SAVE_EVERY,
    "per_device_train_batch_size": tiny.BATCH,
    "learning_rate": 1e-2,
    "weight_decay": 0.1,
    "use_cpu": True,
    "ddp_backend": "gloo",
    "disable_tqdm": True,
    "report_to": "none",
}
transformers.set_seed(0)
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.1,
    )
)

if variant == "trainer":
    rows = [{"input_ids": row, "labels": row} for row in tiny.rows()[:72]]  # Several epochs.
    arguments = transformers.TrainingArguments(**options)
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
else:
    import datasets
    import peft
    import trl

    files = f"{tiny.ASSETS}/train.jsonl"
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(**options, bf16=False, gradient_checkpointing=False),
        train_dataset=datasets.load_dataset(
            "json", data_files=files, split="train", streaming=True, cache_dir="cache"
        ),
        processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(tiny.ASSETS),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
    )

trainer.train(get_last_checkpoint(out))
trainer.save_model()
trainer.save_state()
