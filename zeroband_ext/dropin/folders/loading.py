"""Sends a Distributed Checkpoint's load to this island's part of the folder, or warns."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

from zeroband_ext._config import settings as _settings
from zeroband_ext._config.log import log, printable
from zeroband_ext._model import loads
from zeroband_ext._session import process_state
from zeroband_ext._torch.patching import Function
from zeroband_ext.dropin.folders import claims
from zeroband_ext.dropin.folders.claims import COPY_FOLDER, METADATA, Checkpoint, Contents, Folder
from zeroband_ext.dropin.folders.identity import Identity

SOURCE = "_zeroband_source"  # An attribute that a reader gains.


class Source(NamedTuple):
    given_path: Any
    path: Any
    folder: Folder
    checkpoint: Checkpoint


class Choice(NamedTuple):
    """It travels in a rank's plan, so that the coordinating rank can compare them."""

    subfolder: str
    save: str


def _identity() -> Identity | None:
    if process_state.current is not None:
        return Identity.of(process_state.current.session)
    with contextlib.suppress(ValueError):  # A script may load before init_process_group.
        if name := _settings.from_environment("island"):
            return Identity(name)
    return None


def _described(checkpoint: Checkpoint) -> str:
    claim = checkpoint.claim
    step = f" from step {claim.progress[-1]}" if any(claim.progress) else ""
    return printable(f"that of {claim.island or 'an unknown session'}{step}")


def _choose(folder: Folder, contents: Contents) -> Checkpoint | None:
    """None leaves the load to torch."""
    identity, newest = _identity(), contents.newest()
    found = {each.subfolder: each for each in contents.checkpoints}
    made = {subfolder: each.claim for subfolder, each in found.items()}
    subfolder = identity.subfolder_among(made) if identity else None
    own = None if subfolder is None else found[subfolder]
    if contents.plain_time_ns is not None:
        return own if own and own.complete and own.time_ns > contents.plain_time_ns else None
    if own is not None and own.complete:
        if newest is not None and own.claim.is_behind(newest.claim):
            message = "loading this island's checkpoint from %s, though %s is later"
            log.warning(message, folder.path, _described(newest))
        return own
    begun = [each for each in found.values() if each.claim.state != claims.CLAIMED]
    if newest is None:
        if any(each.claim.state == claims.SAVING for each in begun):
            cause = f"no save to {folder.path} has run to its end"
            log.warning("%s", cause)  # Some releases of torch drop the error's text.
            raise RuntimeError(f"zeroband: {cause}")
        if begun:
            log.warning("the last save to %s may not have run to its end", folder.path)
        return None
    if identity is not None:
        reason = "this island's last save did not end" if own else "this island has not saved"
        log.warning("%s in %s, so it loads %s", reason, folder.path, _described(newest))
    elif len(begun) > 1:
        log.warning(
            "%d islands have saved to %s; loading the newest complete checkpoint, %s. Set "
            "ZEROBAND_ISLAND to load another",
            *(len(begun), folder.path, _described(newest)),
        )
    return newest


def _redirect(reader: Any, claim_name: str) -> Source | None:
    earlier = vars(reader).pop(SOURCE, None)
    if earlier is not None and reader.path is earlier.path:  # The reader is being used again.
        reader.path = earlier.given_path
    folder = Folder.of(reader, getattr(reader, "path", ""), claim_name)
    if folder is None or not folder.exists(claim_name):
        return None
    if (checkpoint := _choose(folder, folder.contents())) is None:
        return None
    given = reader.path
    if checkpoint.subfolder:
        reader.path = reader.fs.concat_path(given, checkpoint.subfolder)
        log.info("loading the checkpoint in %s", reader.path)
    source = vars(reader)[SOURCE] = Source(given, reader.path, folder, checkpoint)
    return source


def read_metadata(original: Function, reader: Any, *args: Any, **kwargs: Any) -> Any:
    source = _redirect(reader, claims.CLAIM)
    if source is None or source.checkpoint.subfolder or kwargs.get("rank") is not None:
        return original(reader, *args, **kwargs)
    # The root's metadata may be another island's, so its owner reads its own copy. If it saved
    # a file for each rank there is no copy, and torch goes on to ask for those.
    claim = source.checkpoint.claim
    if not claim.nested and (source.folder.exists(COPY_FOLDER, METADATA) or not claim.has_metadata):
        reader.path = reader.fs.concat_path(source.path, COPY_FOLDER)
    try:
        return original(reader, *args, **kwargs)
    finally:
        reader.path = source.path


def read_safetensors_metadata(original: Function, reader: Any, *args: Any, **kwargs: Any) -> Any:
    _redirect(reader, claims.SAFETENSORS_CLAIM)
    return original(reader, *args, **kwargs)


def prepare_local_plan(original: Function, reader: Any, plan: Any) -> Any:
    plan = original(reader, plan)
    if (source := vars(reader).get(SOURCE)) is None or plan.storage_data is not None:
        return plan
    choice = Choice(source.checkpoint.subfolder, source.checkpoint.claim.save)
    return dataclasses.replace(plan, storage_data=choice)


def prepare_global_plan(original: Function, reader: Any, plans: Any) -> Any:
    if len({each.storage_data for each in plans if isinstance(each.storage_data, Choice)}) > 1:
        raise RuntimeError(
            f"zeroband: the ranks have found different checkpoints in {reader.path}, as when "
            "another island saves there during the load; load again"
        )
    return original(reader, plans)


def read_data(original: Function, reader: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's readers have read everything when they return."""
    result = original(reader, *args, **kwargs)
    if (source := vars(reader).get(SOURCE)) is not None:
        checkpoint = source.checkpoint
        if source.folder.claim_in(checkpoint.subfolder) != checkpoint.claim:
            raise RuntimeError(
                f"zeroband: the checkpoint in {reader.path} was overwritten during the load; "
                "load again"
            )
    loads.note_model()  # It may have filled the model's own tensors.
    return result
