"""torchtitan's loader on its own: each kind of source, with and without DATA_SHARD."""

import itertools
import json
import types

import pytest
import torch

from tests.support.cluster import eventually, together
from zeroband_ext._session import process_state

pytestmark = [pytest.mark.stacks, pytest.mark.ci_stacks]

ROWS = 40
SOURCES = ("indexed", "streamed", "concatenated")


def _loader(folder, source, shuffle=False, rank=0, ranks=1):
    if torch.__version__ < "2.15":
        import tests.stacks.stand_ins.older_torch  # noqa: F401
    from torchtitan.components.data import dataset, loader, sources

    def indexed(pattern):
        files = sources.IndexedJsonlSource.Config(patterns=(str(folder / pattern),))
        return dataset.SingleDatasetConfig(source=files)

    files = {"data_files": str(folder / "?.jsonl"), "cache_dir": folder / "cache"}
    stream = sources.HuggingFaceStreamingSource.Config(
        path="json", split="train", load_dataset_kwargs=files
    )
    graphs = {
        "indexed": indexed("?.jsonl"),
        "streamed": dataset.SingleDatasetConfig(source=stream),
        "concatenated": dataset.DatasetConcatConfig(
            datasets=(indexed("0.jsonl"), indexed("1.jsonl"))
        ),
    }

    def collate(rows):
        return rows[0]["n"]

    collate.num_rows_per_microbatch = lambda: 1
    config = loader.GrainDataLoader.Config(
        dataset=graphs[source],
        collator=types.SimpleNamespace(build=lambda context: collate),
        shuffle=shuffle,
        streaming_shuffle_buffer_size=5,
    )
    sizes = {"max_context_length": 1, "num_tokens_per_microbatch": 1}
    return loader.GrainDataLoader(
        config, dp_world_size=ranks, dp_rank=rank, tokenizer=None, **sizes
    )


def _take(loader, count):
    return list(itertools.islice(loader, count))


def _read(script, folder, count):
    with torch.no_grad():  # As the validator builds its loader.
        assert all(_take(_loader(folder, each), ROWS) == list(range(ROWS)) for each in SOURCES)
    return {
        (source, shuffle): [_take(_loader(folder, source, shuffle, r, 2), count) for r in (0, 1)]
        for source in SOURCES
        for shuffle in (False, True)
    }


def _resume_under_another_index(script, folder):
    def become(index):
        process_state.current.session.claim_index(index)
        eventually(lambda: script.status().island_index == index, "the index")

    own = script.status().island_index
    for source, stop in itertools.product(SOURCES, (3, 30)):
        loader = _loader(folder, source)
        _take(loader, stop)
        state = loader.state_dict()
        become(7)
        resumed = _loader(folder, source)
        resumed.load_state_dict(state)
        become(own)
        assert _take(resumed, 2 * ROWS) == _take(loader, 2 * ROWS), (source, stop)


@pytest.fixture
def folder(tmp_path):
    for number, rows in enumerate(torch.arange(ROWS).chunk(2)):
        lines = [json.dumps({"n": n}) for n in rows.tolist()]
        (tmp_path / f"{number}.jsonl").write_text("\n".join(lines))
    return tmp_path


def test_islands_read_all_rows_in_other_orders_and_resume(cluster, folder):
    islands = cluster.islands("ab")
    a, b = together(islands, _read, folder, ROWS // 2)
    for case in a:
        firsts = [row for rank in (*a[case], *b[case]) for row in rank[:5]]
        assert len(set(firsts)) == len(firsts), case
        # With shuffling, an island that starts within an epoch goes on into another order.
        for ranks in () if case[1] else (a[case], b[case]):
            assert sorted(ranks[0] + ranks[1]) == list(range(ROWS)), case
    islands[1].do(_resume_under_another_index, folder)


def test_data_shard_gives_parts_that_stay_disjoint_over_epochs(cluster, folder):
    islands = [cluster.island(name, data_shard=f"{n}/2") for n, name in enumerate("ab")]
    a, b = together(islands, _read, folder, ROWS)
    for case in a:
        parts = [set(itertools.chain(*each[case])) for each in (a, b)]
        assert sorted([*parts[0], *parts[1]]) == list(range(ROWS)), case
