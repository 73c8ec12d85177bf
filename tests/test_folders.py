"""Islands that save to one path."""

import io
import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from tests.support import layouts, toy
from tests.support.checkpointing import Distributed, resume, save
from tests.support.cluster import RankError, eventually, together
from tests.support.script import Script

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

SHARED = "shares the checkpoint folder"
RELEASED = Path(__file__).parent / "checkpoints/shared-folder"


def state_of(name, version=0):
    """Its tensor and its label both say whose it is."""
    return {"w": torch.full((50,), ord(name) + version / 8), "label": f"{name}{version}"}


def label_of(state):
    label = state.get("label") or f"{chr(int(state['w'][0]))}{int(state['w'][0] % 1 * 8)}"
    assert torch.equal(state["w"], state_of(label[0], int(label[1]))["w"])
    return label


def put(script, path, version=0, **more):
    dcp.save({**state_of(script.name, version), **more}, checkpoint_id=path)


def get(_, path):
    dcp.load(state := state_of("?"), checkpoint_id=path)
    return label_of(state)


def convert(script, path):
    dcp_to_torch_save(path, target := f"{os.environ['TEST_STORE']}-{script.rank}.pt")
    return label_of(torch.load(target))


def as_torch_alone_reads(path):
    """What a machine without zeroband gets: the files that the root's metadata names."""
    metadata = pickle.loads((path / ".metadata").read_bytes())
    state = {}
    for index, place in metadata.storage_data.items():
        with open(path / place.relative_path, "rb") as file:
            file.seek(place.offset)
            state[index.fqn] = torch.load(io.BytesIO(file.read(place.length)), weights_only=False)
    return label_of(state)


def in_turn(islands, function, *args, **kwargs):
    return [island.do(function, *args, **kwargs) for island in islands]


def joined(cluster, names="ab", ranks=1):
    islands = cluster.islands(names, ranks)
    together(islands, Script.join, layouts.ddp)
    return islands


def assert_warned_once(island, text):
    island.await_log(text)
    assert sum(text in each for each in island.warnings) == 1
    assert "runs/{island}" in island.log and "another working directory" in island.log


@pytest.fixture
def path(cluster):
    return cluster.folder / "out" / "shared"


@pytest.mark.heavy
@pytest.mark.parametrize("named", [True, False])
def test_islands_that_save_to_one_folder_never_mix(cluster, path, named):
    def start():
        islands = cluster.islands("ab", 2, **({} if named else {"island": None}))
        together(islands, Script.build, layouts.fsdp2, toy.adam)
        return islands

    islands = start()
    for steps in (2, 2, 3):
        together(islands, Script.train, steps)
        together(islands, save, Distributed(), path.parent, path.name)
    never_stopped = together(islands, Script.train, 4)
    for island in islands:
        assert_warned_once(island, SHARED)
    cluster.kill_all()
    islands = start()
    together(islands, resume, Distributed(), path.parent, 7, path.name)
    toy.assert_identical(never_stopped, together(islands, Script.train, 4))
    assert not any(island.warnings for island in islands)
    together(islands, save, Distributed(), path.parent, path.name)
    assert len(list(path.glob("**/__0_0.distcp"))) == 2


def _by_url(script, path):
    put(script, f"file://{path}")


def _in_a_thread(script, path):
    dcp.async_save(state_of(script.name), checkpoint_id=path).result()


def _in_a_process(script, path):
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    how = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS}
    dcp.async_save(state_of(script.name), checkpoint_id=path, **how).result()


def _with_one_writer_twice(script, path):
    writer = dcp.FileSystemWriter(path)
    for version in (1, 0):
        dcp.save(state_of(script.name, version), storage_writer=writer)
    assert writer.path == path


def _without_overwriting(script, path):
    dcp.save(state_of(script.name), storage_writer=dcp.FileSystemWriter(path, overwrite=False))


@pytest.mark.parametrize(
    "how",
    [
        *(put, _by_url, _in_a_thread, _with_one_writer_twice, _without_overwriting),
        pytest.param(_in_a_process, marks=pytest.mark.launching),
    ],
)
def test_each_way_to_save_and_to_load_gives_an_island_its_own(cluster, path, how):
    islands = joined(cluster)
    together(islands, how, path)
    assert together(islands, get, path) == ["a0", "b0"]
    assert together(islands, get, f"file://{path}") == ["a0", "b0"]
    assert together(islands, convert, path) == ["a0", "b0"]
    assert as_torch_alone_reads(path) in ("a0", "b0")
    for island in islands:
        assert_warned_once(island, SHARED)
        assert len(island.warnings) == 1


def test_saves_without_collectives(cluster, path):
    def put_by_rank(script):
        dcp.save(state_of(script.name, 1), checkpoint_id=path, use_collectives=False)

    a, b = islands = joined(cluster)
    in_turn(islands, put, path)
    a.do(put_by_rank)
    b.do(put, path, 2)
    assert together(islands, get, path) == ["a1", "b2"]
    b.do(put_by_rank)
    assert together(islands, get, path) == ["a1", "b1"]


def test_a_store_that_is_not_a_local_file_system(cluster, path):
    """To zeroband this is as an object store: no island owns the root."""

    def through_fsspec(function):
        def call(script, *args):
            from fsspec import register_implementation
            from fsspec.implementations.dirfs import DirFileSystem

            class Store(DirFileSystem):
                protocol = "store"

                def __init__(self):
                    super().__init__(str(path.parent), target_protocol="file")

            register_implementation("store", Store, clobber=True)
            return function(script, f"store://{path.name}", *args)

        return call

    path.parent.mkdir()
    a, b = islands = joined(cluster, ranks=2)
    together(islands, through_fsspec(put))
    assert together(islands, through_fsspec(get)) == ["a0", "b0"]
    for island, version in ((b, 1), (a, 2)):
        island.do(through_fsspec(put), version)
        assert as_torch_alone_reads(path) == f"{island.name}{version}"
    assert together(islands, through_fsspec(get)) == ["a2", "b1"]


@pytest.mark.parametrize("consolidated", [False, True])
def test_safetensors(cluster, path, consolidated):
    safetensors = pytest.importorskip("safetensors.torch")

    def export(script):
        how = {"save_distributed": consolidated, "enable_consolidation": consolidated}
        writer = dcp.HuggingFaceStorageWriter(str(path), **how)
        dcp.save({"w": state_of(script.name, 1)["w"]}, storage_writer=writer)

    def fetch(_):
        state = {"w": torch.zeros(50)}
        dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(path)))
        return label_of(state)

    islands = joined(cluster)
    in_turn(islands[::-1], put, path)
    in_turn(islands, export)
    assert together(islands, fetch) == ["a1", "b1"]
    assert together(islands, get, path) == ["a0", "b0"]
    (in_the_root,) = path.glob("*.safetensors")
    assert label_of(safetensors.load_file(in_the_root)) == "a1"
    for island in islands:
        island.await_log("Only the first island's safetensors files lie in the folder itself")


def test_a_load_without_an_island_gets_the_furthest_checkpoint_and_says_so(cluster, path):
    a, b = islands = joined(cluster)
    in_turn(islands, put, path)
    a.kill()
    b.do(Script.train, 6)
    b.do(put, path, 1)
    again = cluster.island("a")  # It saves later than b, but before it has joined the run.
    eventually(lambda: "b" in again.do(Script.status).islands, "the run to be found")
    again.do(put, path, 2)
    assert as_torch_alone_reads(path) == "b1"
    assert again.do(get, path) == "a2" and "though that of b from step 6 is later" in again.log

    export = cluster.launch("x", island=None, coordinator=None)
    assert export.do(get, path) == export.do(convert, path) == "b1"
    assert "2 islands have saved to" in export.log and "that of b from step 6" in export.log
    assert cluster.launch("a").do(get, path) == "a2"  # Before init_process_group.

    cluster.kill_all()
    cluster.island("c", min_islands=1).do(put, path)  # A new run, though a shorter one.
    assert as_torch_alone_reads(path) == "c0"


@pytest.mark.parametrize("zeroband", ["1", "0"], ids=["installed", "absent"])
@pytest.mark.launching
def test_a_new_process_loads_the_final_model(cluster, path, zeroband):
    islands = cluster.islands("ab", 2, total_steps=7)
    together(islands, Script.build, layouts.fsdp2)
    final, _ = together(islands, Script.train, 7)
    in_turn(islands, lambda script: dcp.save(script.model.state_dict(), checkpoint_id=path) and 0)
    target = cluster.folder / "model.pt"
    converter = [sys.executable, "-m", "torch.distributed.checkpoint.format_utils"]
    done = subprocess.run(
        [*converter, "dcp_to_torch", path, target],
        env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": zeroband},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert ("2 islands have saved to" in done.stderr) == (zeroband == "1")
    toy.assert_identical(final, torch.load(target))


def test_a_restarted_island_leaves_a_dead_ones_checkpoint_alone(cluster, path):
    in_turn(joined(cluster), put, path)
    cluster.kill_all()
    b, c = cluster.islands("bc")
    assert c.do(get, path) == "b0" and "this island has not saved in" in c.log
    together([b, c], put, path, 1)
    assert together([cluster.island("a"), b, c], get, path) == ["a0", "b1", "c1"]


def _put_and_die(script, path, operation):
    """Is killed just before its nth change to the file system. Returns if there are fewer."""
    left = [operation]

    def count(event, arguments):
        changes = event in ("os.remove", "os.rename", "os.mkdir") or (
            event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        )
        if changes and str(path) in str(arguments[0]):
            left[0] -= 1
            if left[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    dcp.save(state_of(script.name, 1), checkpoint_id=path, no_dist=True)


@pytest.mark.heavy
@pytest.mark.parametrize("victim", ["a", "b"], ids=["root", "subfolder"])
def test_a_crash_at_any_point_of_a_save(cluster, path, victim):
    islands = dict(zip("ab", joined(cluster), strict=True))
    other = islands["b" if victim == "a" else "a"]
    in_turn([islands["a"], other, islands[victim]], put, path)

    def crash_in_a_child(script, copy, operation):
        if (child := os.fork()) == 0:
            try:
                _put_and_die(script, copy, operation)
            finally:
                os._exit(0)
        return os.waitpid(child, 0)[1] != 0

    outcomes = []
    for operation in itertools.count():
        copy = shutil.copytree(path, path.with_name(f"copy{operation}"))
        crashed = islands[victim].do(crash_in_a_child, copy, operation)
        assert other.do(get, copy) == f"{other.name}0"
        outcomes.append(islands[victim].do(get, copy))
        told = f"last save did not end in {copy}," in islands[victim].log
        assert told == (outcomes[-1][0] != victim)
        if (copy / ".metadata").exists():
            assert as_torch_alone_reads(copy) in ("a0", "b0", f"{victim}1")
        islands[victim].do(put, copy, 2)
        assert together(islands.values(), get, copy) == [
            f"{name}{2 * (name == victim)}" for name in "ab"
        ]
        assert as_torch_alone_reads(copy) == f"{victim}2"
        if not crashed:
            break
    stages = [label for label, _ in itertools.groupby(outcomes)]
    assert stages == [f"{victim}0", f"{other.name}0", f"{victim}1"]


class Unsaveable:
    def __reduce__(self):
        raise OSError("no space left")


def test_a_torn_checkpoint_is_never_loaded(cluster, path):
    """torch alone would take the new file of one rank with the old file of the other."""

    def put_by_rank(script, version):
        state = {f"w{script.rank}": torch.full((9,), version)}
        if version and script.rank == 1:
            state["more"] = Unsaveable()
        try:
            dcp.save(state, checkpoint_id=path)
        except dcp.CheckpointException:
            return "failed"

    a = cluster.island("a", 2, min_islands=1)
    assert a.do(put_by_rank, 0) is None
    assert a.start(put_by_rank, 1).of_each_rank() == ["failed"] * 2
    with pytest.raises(RankError, match="CheckpointException"):
        a.do(lambda _: dcp.load({"w0": torch.zeros(9)}, checkpoint_id=path))
    assert f"no save to {path} has run to its end" in a.warnings
    assert not (path / ".metadata").exists()


def test_a_save_during_a_load_is_noticed(cluster, path):
    def load_slowly(_):
        class Waiting(dcp.DefaultLoadPlanner):
            def finish_plan(self, plan):
                print("planned", flush=True)
                eventually((path / "go").exists, "the other's save")
                return plan

        dcp.load(state_of("?"), checkpoint_id=path, planner=Waiting())

    a, b = joined(cluster)
    a.do(put, path)
    loading = b.start(load_slowly)
    b.await_log("planned")
    a.do(put, path, 1)
    (path / "go").touch()
    with pytest.raises(RankError, match="was overwritten during the load"):
        loading.result()


@pytest.mark.parametrize("fault", ["not a folder", "full disk", "exists"])
def test_a_failed_save_raises_what_it_raises_under_gloo(cluster, path, fault):
    def attempt(script):
        target = path / script.name
        if fault == "not a folder":
            path.parent.mkdir(exist_ok=True), path.touch()
        elif fault == "exists":
            put(script, target)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if fault == "full disk" and script.rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        writer = dcp.FileSystemWriter(target, overwrite=False)
        try:
            dcp.save(state_of("z") | {script.rank: torch.ones(1)}, storage_writer=writer)
        except dcp.CheckpointException as error:
            return {type(cause) for cause, _ in error.failures.values()}
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            dist.barrier()

    plain = cluster.launch("p", 2, coordinator=None)
    plain.do(Script.init, "gloo")
    expected = plain.start(attempt).of_each_rank()
    a = cluster.island("a", 2, min_islands=1)
    assert all(expected) and a.start(attempt).of_each_rank() == expected
    if fault != "not a folder":
        assert fault != "exists" or a.do(get, path / "a") == "a0"
        a.do(put, path / "a", 1)
        assert a.do(get, path / "a") == "a1"


def test_a_plain_jobs_save_replaces_the_islands(cluster, path):
    a, b = islands = joined(cluster)
    in_turn(islands, put, path)
    dcp.save(state_of("p"), checkpoint_id=path)
    assert together(islands, get, path) == ["p0", "p0"]
    with pytest.raises(RankError, match="Checkpoint already exists"):
        cluster.island("c").do(_without_overwriting, path)
    b.do(put, path, 1)
    assert together(islands, get, path) == ["b1", "b1"]
    assert "so it loads that of b" in a.log


def test_a_damaged_claim_gives_nobody_anothers_checkpoint_in_silence(cluster, path):
    a, b = islands = joined(cluster)
    in_turn([a, b, a], put, path)
    (path / ".zeroband-claim").write_text("{")
    assert b.do(get, path) == "b0"
    a.do(get, path)
    assert "so it loads that of" in a.log
    together(islands, put, path, 1)
    assert together(islands, get, path) == ["a1", "b1"]


@pytest.mark.parametrize("torn", [False, True])
def test_a_folder_whose_claims_have_no_state(cluster, path, torn):
    """As the first release wrote it, with a in the root. It claimed before it wrote the data."""
    shutil.copytree(RELEASED, path)
    for age, name in enumerate(
        ["b/.metadata", "b/.zeroband-claim", ".metadata", ".zeroband-claim"]
    ):
        os.utime(path / name, (1e9 - age, 1e9 - age))
    if torn:
        (path / ".zeroband-claim").write_text(
            json.dumps({"island": "a", "index": 0, "save": "new"})
        )
        os.truncate(path / "__0_0.distcp", 100)
    a, b = islands = joined(cluster)
    of_a = "b0" if torn else "a0"
    assert together(islands, get, path) == [of_a, "b0"]
    assert (len(a.warnings), b.warnings) == (torn, [])
    assert cluster.launch("x", island=None).do(get, path) == "b0"
    b.do(put, path, 1)
    assert together(islands, get, path) == ["b1" if torn else "a0", "b1"]
    assert as_torch_alone_reads(path) == "b1"
    a.do(put, path, 1)
    assert together(islands, get, path) == ["a1", "b1"]


def test_islands_with_paths_of_their_own_see_torchs_files_and_no_warning(cluster, path):
    def save_everything(script):
        own = path / script.name
        for version in (0, 1):
            put(script, own, version)
            put(script, own / "best", version + 2)
            if script.rank == 0:
                torch.save(state_of(script.name, version), own / "extra.pt")
        return get(script, own), get(script, own / "best")

    islands = joined(cluster, ranks=2)
    assert together(islands, save_everything) == [("a1", "a3"), ("b1", "b3")]
    together(islands, save_everything)
    assert {each.name for each in (path / "b").glob("[!.]*")} == {
        *("__0_0.distcp", "__1_0.distcp", "best", "extra.pt")
    }
    assert as_torch_alone_reads(path / "b") == "b1"
    assert not any(island.warnings for island in islands)


def test_a_script_that_renames_its_folder_is_warned(cluster, path):
    def put_and_rename(script, step):
        put(script, path)
        shutil.rmtree(path.with_name(f"step{step}"), ignore_errors=True)
        path.rename(path.with_name(f"step{step}"))

    islands = joined(cluster)
    in_turn(islands, put_and_rename, 1)
    for island in islands:
        assert_warned_once(island, SHARED)


def test_torch_save_to_one_path_warns_both_islands(cluster):
    file = cluster.folder / "last.pt"
    torch.save(0, file)  # From an earlier launch.
    a, b = joined(cluster)
    for size in (1, 100):
        a.do(lambda _, size: torch.save(torch.zeros(size), file), size)
    assert not a.warnings
    b.do(lambda _: torch.save(torch.zeros(10_000), file))
    for island in (a, b):
        assert_warned_once(island, "which another process has also written")


def test_a_writer_of_an_unknown_kind_is_named(cluster, path):
    def put_elsewhere(script):
        class Elsewhere(dcp.filesystem.FileSystem):
            pass

        writer = dcp.FileSystemWriter(path / script.name)
        writer.fs = Elsewhere()
        dcp.save(state_of(script.name), storage_writer=writer)

    a, _ = joined(cluster)
    a.do(put_elsewhere)
    assert_warned_once(a, "cannot keep apart what islands save through FileSystemWriter")
