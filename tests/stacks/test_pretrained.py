"""Weights from transformers' `from_pretrained` beat fresh ones, though they precede the group."""

import pytest
import torch

from tests.support.cluster import command, finish

pytestmark = [pytest.mark.stacks, pytest.mark.ci_stacks]

SCRIPT = """
import sys, torch, transformers
folder, island = sys.argv[1:]
if island == "island1":
    model = transformers.AutoModel.from_pretrained(folder)
else:
    model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(folder))
torch.distributed.init_process_group("zeroband")
optimizer = torch.optim.SGD(model.parameters(), lr=0)
model(torch.tensor([[1, 2, 3]])).last_hidden_state.sum().backward()
optimizer.step()
torch.save(model.state_dict(), f"{folder}/{island}.pt")
"""


def test_the_run_starts_from_the_island_that_has_them(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8)
    trained = transformers.AutoModel.from_config(config)
    trained.save_pretrained(tmp_path)
    (script := tmp_path / "job.py").write_text(SCRIPT)
    status, output = finish(command("run", script, tmp_path, "{island}"))
    assert status == 0, output
    for island in ("island0", "island1"):
        weights = torch.load(tmp_path / f"{island}.pt")
        torch.testing.assert_close(weights, trained.state_dict(), rtol=0, atol=0)
