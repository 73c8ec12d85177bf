"""Sends a Distributed Checkpoint's save to this island's part of the folder."""

import copy
import dataclasses
import pickle
import time
import uuid
from typing import Any

from torch.distributed import checkpoint as dcp

from zeroband_ext._session import process_state
from zeroband_ext._torch.names import find
from zeroband_ext._torch.patching import Function
from zeroband_ext.dropin.folders import claims, sharing
from zeroband_ext.dropin.folders.claims import COPY_FOLDER, METADATA, Claim, Folder
from zeroband_ext.dropin.folders.identity import Identity


def _is_safetensors(writer: Any) -> bool:
    return isinstance(writer, getattr(dcp, "HuggingFaceStorageWriter", ()))


class IslandWriter:
    """Stands in for one of torch's writers, for one save.

    It touches files only inside the writer's own methods, where torch turns an error on any rank
    into a CheckpointException on all. It can be pickled, for a save in another process.
    """

    def __init__(self, writer: Any, folder: Folder, identity: Identity, claim: Claim) -> None:
        self._writer, self._folder, self._identity, self._claim = writer, folder, identity, claim
        self._subfolder = ""
        self._given = {
            name: getattr(writer, name)
            for name in ("path", "consolidated_output_path")
            if getattr(writer, name, None) is not None
        }

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling asks before there is a writer.
            raise AttributeError(name)
        return getattr(self._writer, name)

    def restore_paths(self) -> None:
        vars(self._writer).update(self._given)

    def prepare_local_plan(self, plan: Any) -> Any:
        """On every rank. They choose alike, because the root is claimed only once."""
        folder, writer = self._folder, self._writer
        folder.claim_root(self._claim)
        # A plain job's checkpoint is for torch to refuse, as it would without islands.
        if writer.overwrite or folder.contents().plain_time_ns is None:
            self._subfolder = self._choose_subfolder()
        if self._subfolder and "consolidated_output_path" in self._given:
            base = writer.fs.concat_path(writer.consolidated_output_path, self._subfolder)
            writer.consolidated_output_path = str(base)
            writer.path = writer.fs.concat_path(base, writer.path.name)
        elif self._subfolder:
            writer.path = writer.fs.concat_path(writer.path, self._subfolder)
        return writer.prepare_local_plan(plan)

    def _choose_subfolder(self) -> str:
        folder = self._folder
        if (own := self._identity.subfolder_among(folder.claims())) is not None:
            return own
        name = claims.subfolder_for(self._identity.name)
        while True:  # The script may have saved something else under that name.
            claim = folder.claim_in(name)
            if claim is None and not folder.exists(name, METADATA):
                return name
            if claim is not None and claim.nested and self._identity.owns(claim):
                return name
            name += "_"

    def prepare_global_plan(self, plans: Any) -> Any:
        """On the coordinating rank, once all ranks have a plan and before any of them writes."""
        plans = self._writer.prepare_global_plan(plans)
        folder, subfolder = self._folder, self._subfolder
        self._writer.save_id = str(uuid.uuid4())  # A writer that is used again keeps its id.
        self._claim = dataclasses.replace(
            self._claim,
            save=self._writer.save_id,
            state=claims.SAVING,
            nested=bool(subfolder),
            has_metadata=not folder.is_safetensors and self._writer.use_collectives,
        )
        if not folder.is_safetensors and not subfolder:
            folder.remove(METADATA)  # Beside the new claim, it would look like a plain job's.
        folder.set_claim(subfolder, self._claim)
        if not folder.is_safetensors:
            folder.remove(subfolder, METADATA)
            folder.remove(subfolder, COPY_FOLDER, METADATA)
        _publish(folder, over_plain=False)
        return plans

    def finish(self, metadata: Any, results: Any) -> None:
        self._writer.finish(metadata=metadata, results=results)
        folder, subfolder = self._folder, self._subfolder
        if self._claim.has_metadata:
            folder.write(self._copy_of(metadata, results), subfolder, COPY_FOLDER, METADATA)
        # Later than all that is here, whatever the clocks of other hosts say.
        time_ns = max([time.time_ns(), *(each.time_ns + 1 for each in folder.claims().values())])
        saved = dataclasses.replace(self._claim, state=claims.SAVED, time_ns=time_ns)
        folder.set_claim(subfolder, saved)
        _publish(folder, over_plain=True)

    def _copy_of(self, metadata: Any, results: Any) -> bytes:
        """Not read back from the root, where another island may have replaced the file already."""
        prefix = f"{self._subfolder}/" if self._subfolder else ""
        places = {each.index: each.storage_data for of_a_rank in results for each in of_a_rank}
        made = copy.copy(metadata)  # Some releases of torch leave these three fields unset in it.
        made.version = dcp.filesystem.CURRENT_DCP_VERSION
        made.storage_meta = dataclasses.replace(
            self._writer.storage_meta(), save_id=claims.COPY_MARK + self._claim.save
        )
        made.storage_data = {
            index: dataclasses.replace(place, relative_path=prefix + place.relative_path)
            for index, place in places.items()
        }
        return pickle.dumps(made)


def _publish(folder: Folder, over_plain: bool) -> None:
    """Makes the root's metadata that of the newest complete checkpoint, or removes it.

    Islands may do this at once. Each looks again after it has written, so the last is right.
    """
    published: list[Claim] | None = None
    while not folder.is_safetensors:
        contents = folder.contents()
        seen = [each.claim for each in contents.checkpoints]
        newest, present = contents.newest(), contents.root_metadata
        if not seen or seen == published or (contents.plain_time_ns is not None and not over_plain):
            return
        if newest is not None and claims.describes(present, newest.claim):
            return
        root = contents.checkpoints[0]
        if contents.plain_time_ns is not None:
            folder.remove(COPY_FOLDER, METADATA)  # The plain job overwrote the data behind it.
        elif root.complete and present and root.claim.state in (claims.STATELESS, claims.DAMAGED):
            _keep_a_copy(folder, present)
        wanted = newest and folder.read(newest.subfolder, COPY_FOLDER, METADATA)
        if wanted:
            folder.write(wanted, METADATA)
        elif root.claim.state != claims.SAVING or claims.COPY_MARK.encode() in present:
            folder.remove(METADATA)
        published = seen


def _keep_a_copy(folder: Folder, root_metadata: bytes) -> None:
    """The root's owner may have made none, and its metadata is about to be replaced."""
    if not folder.exists(COPY_FOLDER, METADATA) and claims.COPY_MARK.encode() not in root_metadata:
        folder.write(root_metadata, COPY_FOLDER, METADATA)


def _for_this_island(writer: Any) -> IslandWriter | None:
    """None if the writer is to be left as it is."""
    process = process_state.current
    if process is None or isinstance(writer, IslandWriter):
        return None
    session, folder = process.session, None
    if isinstance(writer, dcp.FileSystemWriter):
        path = getattr(writer, "consolidated_output_path", None) or writer.path
        name = claims.SAFETENSORS_CLAIM if _is_safetensors(writer) else claims.CLAIM
        folder = Folder.of(writer, path, name)
    if folder is None:
        sharing.warn_of_an_unknown_writer(session, writer)
        return None
    from zeroband_ext._api import status  # It loads the core, which other jobs do not need.

    now = status()
    # Until it has joined, an island's weights have none of the run's progress.
    joined = process.trainer is not None and process.trainer.joined
    claim = Claim(
        island=session.name,
        index=session.index,
        state=claims.CLAIMED,
        folder=folder.name,
        progress=[now.round, now.global_step] if joined else [0, 0],
        island_id=session.id,
        live_ids=[island["id"] for island in session.islands()],
    )
    sharing.watch_folder(session, folder)
    return IslandWriter(writer, folder, Identity.of(session), claim)


def save(original: Function, state_dict: Any, storage_writer: Any, *args: Any, **kw: Any) -> Any:
    if (writer := _for_this_island(storage_writer)) is None:
        return original(state_dict, storage_writer, *args, **kw)
    try:
        return original(state_dict, writer, *args, **kw)
    finally:
        writer.restore_paths()
        sharing.look()


def save_in_a_process(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The process that will do the writing knows nothing of the island."""
    if process_state.current is None:
        return original(*args, **kwargs)
    set_up = find(f"{dcp.__name__}._storage_utils:_storage_setup")
    try:
        given = set_up(kwargs.get("storage_writer"), kwargs.get("checkpoint_id"))
    except RuntimeError:  # There is no usable path. torch reports that through the future.
        return original(*args, **kwargs)
    kwargs.update(storage_writer=_for_this_island(given) or given, checkpoint_id=None)
    return original(*args, **kwargs)
