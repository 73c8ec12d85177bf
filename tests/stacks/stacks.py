"""The stacks, how each is started, and the small model and data that they train on."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch

from tests.stacks.jobs import SCRIPTS

WORDS = ["<unk>", "<bos>", "<eos>", *(f"w{n}" for n in range(61))]


def write_assets(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    draws = random.Random(0)
    rows = [{"text": " ".join(draws.choices(WORDS[3:], k=15))} for _ in range(400)]
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))


def _saved_by_titan(out):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    step = max(int(each.name.removeprefix("step-")) for each in out.glob("checkpoint/step-*"))
    dcp_to_torch_save(out / f"checkpoint/step-{step}", out / "last.pt")
    return step, torch.load(out / "last.pt")


def _saved_by_trainer(out):
    from safetensors.torch import load_file

    (weights,) = out.glob("*.safetensors")
    return json.loads((out / "trainer_state.json").read_text())["global_step"], load_file(weights)


@dataclass(frozen=True)
class Stack:
    name: str
    family: str  # Names the stand-ins, and the script.
    ranks: int = 2
    tensor_parallel: int = 1
    resumes_exactly: bool = True
    # For a stack that states its total: the last step and the weights, from what it saved.
    saved: Callable | None = None

    def words(self, out):
        if self.family == "titan":
            recipe = ["--module", "titan_recipes", "--config", self.name.removeprefix("titan_")]
            return ["torchtitan.train", *recipe, "--output-dir", out]
        return [SCRIPTS / f"train_{self.family}.py", self.name, out]


IN_CI = [
    Stack("titan_fsdp", "titan", saved=_saved_by_titan),
    Stack("trainer", "trainer", saved=_saved_by_trainer),
    Stack("trainer_sft_lora_stream", "trainer", saved=_saved_by_trainer),
]
BY_HAND = [
    Stack("titan_fsdp_tp", "titan", ranks=4, tensor_parallel=2, saved=_saved_by_titan),
    Stack("deepspeed_zero1", "deepspeed"),
    Stack("deepspeed_zero2", "deepspeed"),
    Stack("deepspeed_zero3", "deepspeed"),
    Stack("megatron", "megatron"),
    Stack("accelerate", "accelerate"),
    Stack("lightning", "lightning"),
    Stack("composer_fsdp", "composer"),
    # Under plain Gloo too, a resume gives a rank the optimizer state of another's part.
    Stack("composer_tp", "composer", ranks=4, tensor_parallel=2, resumes_exactly=False),
]
ALL = [
    *(pytest.param(each, id=each.name, marks=pytest.mark.ci_stacks) for each in IN_CI),
    *(pytest.param(each, id=each.name) for each in BY_HAND),
]
