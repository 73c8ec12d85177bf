"""Islands that save to one path."""

import pytest

from tests.support import layouts, toy
from tests.support.checkpointing import Distributed, resume, save
from tests.support.cluster import together
from tests.support.script import Script


@pytest.mark.parametrize("named", [True, False])
def test_islands_that_save_to_one_folder_never_mix(cluster, named):
    def start():
        islands = cluster.islands("ab", 2, **({} if named else {"island": None}))
        together(islands, Script.build, layouts.fsdp2, toy.adam)
        return islands

    islands = start()
    for steps in (2, 2, 3):
        together(islands, Script.train, steps)
        together(islands, save, Distributed(), cluster.folder, "shared")
    never_stopped = together(islands, Script.train, 4)
    assert sum("another island has claimed" in island.log for island in islands) == 1
    cluster.kill_all()
    islands = start()
    together(islands, resume, Distributed(), cluster.folder, 7, "shared")
    toy.assert_identical(never_stopped, together(islands, Script.train, 4))
