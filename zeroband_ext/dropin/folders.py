"""Keeps the Distributed Checkpoints of islands apart, where they save to one path.

The first island to save claims the folder. Any other that has met it in the run saves to a
subfolder of its own name, and a load looks there.
"""

import json
import urllib.parse
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch.distributed.checkpoint import (
    FileSystemReader,
    FileSystemWriter,
    _async_process_executor,
    state_dict_loader,
    state_dict_saver,
)
from torch.distributed.checkpoint._storage_utils import _storage_setup

from zeroband_ext import _process
from zeroband_ext._island import Island
from zeroband_ext._log import log
from zeroband_ext.dropin.patching import Function, wrap

CLAIM = ".zeroband-claim"
METADATA = ".metadata"
LOCK_SECONDS = 120


def install() -> None:
    wrap(state_dict_saver, "_save_state_dict", _save)
    wrap(state_dict_loader, "_load_state_dict", _load)
    wrap(_async_process_executor._ProcessBasedAsyncCheckpointExecutor, "execute_save", _save_apart)


def _claim_on(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / CLAIM).read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def _try_to_claim(folder: Path, island: Island, save_id: str) -> bool:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{CLAIM}.lock", timeout=LOCK_SECONDS):
        claim = _claim_on(folder)
        holder = claim.get("island")
        if holder not in (None, island.name) and island.has_met(holder):
            return False
        # The checkpoint's metadata carries rank 0's id for the save.
        if holder != island.name or island.ranks.rank == 0:
            own = {"island": island.name, "index": island.index, "save": save_id}
            (folder / CLAIM).write_text(json.dumps(own))
    return True


def _redirect(writer: Any) -> None:
    if _process.presence is None or type(writer) is not FileSystemWriter:
        return
    island, folder = _process.presence.island, Path(writer.path)
    if not _try_to_claim(folder, island, writer.save_id):
        name = urllib.parse.quote(island.name, safe="")
        writer.path = folder / (name if not name.startswith(".") else f"_{name}")
        _try_to_claim(writer.path, island, writer.save_id)
        log.info("another island has claimed %s, so this one saves to %s", folder, writer.path)


def _save(original: Function, state_dict: Any, storage_writer: Any, *args: Any, **kw: Any) -> Any:
    _redirect(storage_writer)
    return original(state_dict, storage_writer, *args, **kw)


def _save_apart(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The process that will do the writing knows nothing of the island."""
    if _process.presence is not None:
        writer = _storage_setup(kwargs.get("storage_writer"), kwargs.get("checkpoint_id"))
        _redirect(writer)
        kwargs.update(storage_writer=writer, checkpoint_id=None)
    return original(*args, **kwargs)


def _folder_to_load(folder: Path, island: Island) -> Path:
    def saved_at(each: Path) -> int:
        return (each / METADATA).stat().st_mtime_ns

    candidates = [folder, *(claim.parent for claim in folder.glob(f"*/{CLAIM}"))]
    claims = {each: _claim_on(each) for each in candidates if (each / METADATA).is_file()}
    if not claims or list(claims) == [folder]:
        return folder
    if folder in claims and max(claims, key=saved_at) == folder:
        save_id = str(claims[folder].get("save"))
        if save_id.encode() not in (folder / METADATA).read_bytes():
            return folder  # A run without zeroband has saved here since.

    def merit(each: Path) -> tuple[bool, bool, int]:
        claim = claims[each]
        # An island without a name has a new one at each launch; its index comes round again.
        return (
            claim.get("island") == island.name,
            claim.get("index") == island.index,
            saved_at(each),
        )

    return max(claims, key=merit)


def _load(original: Function, state_dict: Any, storage_reader: Any, *args: Any, **kw: Any) -> Any:
    if _process.presence is not None and type(storage_reader) is FileSystemReader:
        folder = Path(storage_reader.path)
        storage_reader.path = _folder_to_load(folder, _process.presence.island)
        if storage_reader.path != folder:
            log.info("loading this island's checkpoint from %s", storage_reader.path)
    return original(state_dict, storage_reader, *args, **kw)
