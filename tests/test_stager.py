"""The outer state in a lasting stager of `dcp.async_save`, whose memory is pinned on a GPU."""

import gc
import weakref

import pytest
import torch
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from tests.support import checkpointing, layouts, toy
from tests.support.script import Script


def arrays_in(state):
    entries = state["optimizer"]["state"].values()
    arrays = [entry[key] for entry in entries for key in ("zeroband_anchor", "zeroband_momentum")]
    return [getattr(each, "_local_tensor", each) for each in arrays]


def memory_of(state):
    """Weakly, so that memory that is freed and allocated again cannot pass for the same."""
    return weakref.WeakSet(each.untyped_storage() for each in arrays_in(state))


def copies_of(state):
    return [each.clone() for each in arrays_in(state)]


@pytest.mark.parametrize("layout", [layouts.plain, layouts.fsdp2])
def test_a_stager_reuses_its_memory_once_nothing_else_does(cluster, layout):
    def save_often(script):
        def next_state():
            script.train(3)
            return checkpointing.Distributed().get(script)

        stager = DefaultStager(StagingOptions(False, True, False, False))
        first = memory_of(stager.stage(next_state()))
        count = len(first)
        assert count == 2 * len(list(script.model.parameters()))
        writing = stager.stage(state := next_state())
        assert set(memory_of(writing)) == set(first)
        toy.assert_identical(arrays_in(writing), written := copies_of(state))

        del state
        held = next_state()
        assert memory_of(stager.stage(held)).isdisjoint(first)
        toy.assert_identical(arrays_in(writing), written)

        kept = copies_of(held)
        both = stager.stage({"old": held, "new": (state := next_state())})
        toy.assert_identical(kept, arrays_in(held), arrays_in(both["old"]))
        toy.assert_identical(arrays_in(state), arrays_in(both["new"]))
        assert not torch.equal(kept[0], arrays_in(state)[0])

        last = memory_of(both["new"])
        del both, writing
        stager.close()
        gc.collect()
        assert not first and not last

    island = cluster.island("a", min_islands=1)
    island.start(Script.build, layout, toy.adam)
    island.do(save_often)
