"""Hugging Face's streaming data sets give each island rows of its own."""

import itertools
import json

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from tests.support.cluster import together

pytestmark = pytest.mark.launching

ROWS = 48
HELD_OUT = 6


class Packed(IterableDataset):
    """A script's own data set around a stream."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return iter(self.stream)


def _load(folder, files, split="train"):
    import datasets

    paths = [str(each) for each in sorted(folder.glob(f"{files}-*.jsonl"))]
    return datasets.load_dataset(
        "json", data_files={split: paths}, split=split, streaming=True, cache_dir=folder / "cache"
    )


def _generated(folder):
    import datasets

    return datasets.IterableDataset.from_generator(lambda: ({"n": n} for n in range(ROWS)))


STREAMS = {
    "one file": lambda folder: _load(folder, 1),
    "four files": lambda folder: _load(folder, 4),
    "generated": _generated,
    "mapped": lambda folder: _load(folder, 1).map(lambda row: {"m": 0}).with_format("torch"),
    "batch mapped": lambda folder: _load(folder, 1).map(dict, batched=True, batch_size=5),
    "shuffled": lambda folder: _load(folder, 1).shuffle(seed=1, buffer_size=8),
    "shuffled files": lambda folder: _load(folder, 4).shuffle(seed=1, buffer_size=8),
    "skipped": lambda folder: _load(folder, 4).skip(HELD_OUT),
    "wrapped": lambda folder: Packed(_load(folder, 1)),
}


def _rows(loader):
    return [int(row["n"]) for row in loader]


def _read(script, folder):
    seen = {name: _rows(DataLoader(make(folder), None)) for name, make in STREAMS.items()}
    workers = DataLoader(_load(folder, 4), None, num_workers=2, multiprocessing_context="fork")
    return {**seen, "workers": _rows(workers)}


def _read_by_rank(script, folder):
    from datasets.distributed import split_dataset_by_node

    streams = [split_dataset_by_node(_load(folder, n), r, 2) for n in (1, 4) for r in (0, 1)]
    return [_rows(DataLoader(each, None)) for each in streams]


def _resume(script, folder):
    from torchdata.stateful_dataloader import StatefulDataLoader

    # Hugging Face saves no shuffle buffer.
    for name in ("one file", "four files", "generated", "mapped", "batch mapped", "skipped"):
        for stop in (3, 30):
            loader, resumed = (StatefulDataLoader(STREAMS[name](folder), None) for _ in "12")
            rows = iter(loader)
            list(itertools.islice(rows, stop))
            resumed.load_state_dict(loader.state_dict())
            assert _rows(rows) == _rows(resumed), (name, stop)


def _rewind(script, folder):
    """Packers keep the state from before the first row, and load it at each epoch."""
    for name in ("one file", "four files", "generated", "mapped", "shuffled", "skipped"):
        stream = STREAMS[name](folder)
        uncut = stream.state_dict()
        iter(DataLoader(stream, None))
        cut = stream.state_dict()
        first = _rows(DataLoader(stream, None))
        for state in (cut, uncut):
            stream.load_state_dict(state)
            assert _rows(DataLoader(stream, None)) == first, name


def _resume_a_whole_stream(script, folder):
    whole = _load(folder, 1)
    list(itertools.islice(whole, 5))
    resumed = _load(folder, 1)
    resumed.load_state_dict(whole.state_dict())
    return _rows(DataLoader(resumed, None))


def _evaluate(script, folder):
    model = torch.nn.Linear(1, 1)
    seen = [_rows(DataLoader(_load(folder, 1, "validation"), None))]
    with torch.no_grad():
        seen.append(_rows(DataLoader(_load(folder, 1), None)))
    model.eval()
    return [*seen, _rows(DataLoader(_load(folder, 1), None))]


@pytest.fixture
def folder(tmp_path):
    for files in (1, 4):
        for number, rows in enumerate(torch.arange(ROWS).chunk(files)):
            lines = [json.dumps({"n": n}) for n in rows.tolist()]
            (tmp_path / f"{files}-{number}.jsonl").write_text("\n".join(lines))
    return tmp_path


def _all_rows(name):
    return list(range(HELD_OUT if name == "skipped" else 0, ROWS))


def test_islands_begin_with_disjoint_rows_and_an_epoch_keeps_them_all(cluster, folder):
    islands = cluster.islands("ab")
    a, b = together(islands, _read, folder)
    for name in a:
        assert sorted(a[name]) == sorted(b[name]) == _all_rows(name), name
        assert not {*a[name][:20]} & {*b[name][:20]}, name
    for ranks in together(islands, _read_by_rank, folder):
        assert sorted(ranks[0] + ranks[1]) == sorted(ranks[2] + ranks[3]) == list(range(ROWS))
    together(islands, _resume, folder)
    together(islands, _rewind, folder)
    assert together(islands, _evaluate, folder) == [[list(range(ROWS))] * 3] * 2


def test_data_shard_gives_disjoint_parts(cluster, folder):
    islands = [cluster.island(name, data_shard=f"{n}/2") for n, name in enumerate("ab")]
    a, b = together(islands, _read, folder)
    for name in a:
        assert sorted(a[name] + b[name]) == _all_rows(name), name
        assert len(a[name]) == len(b[name]), name
    a, b = together(islands, _read_by_rank, folder)
    assert sorted(itertools.chain(*a, *b)) == sorted(2 * list(range(ROWS)))
    together(islands, _resume, folder)
    together(islands, _rewind, folder)
    assert together(islands, _evaluate, folder) == [[list(range(ROWS))] * 3] * 2


def test_a_position_in_the_whole_stream_starts_the_part_again_and_says_so(cluster, folder):
    islands = [cluster.island(name, data_shard=f"{n}/2") for n, name in enumerate("ab")]
    a, b = together(islands, _resume_a_whole_stream, folder)
    assert sorted(a + b) == list(range(ROWS))
    assert all("this epoch starts again" in island.log for island in islands)


def test_vary_data_0_leaves_a_stream_alone(cluster, folder):
    def read(script):
        return _rows(DataLoader(_load(folder, 4), None))

    assert cluster.island("a", vary_data=0).do(read) == list(range(ROWS))
