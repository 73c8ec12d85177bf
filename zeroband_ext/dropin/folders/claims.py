"""What a checkpoint folder holds when islands share it.

    .zeroband-claim       The island that came first owns the root, where it saves as torch would.
    __0_0.distcp
    .zeroband/.metadata   A copy of that island's metadata.
    b/                    Any other island has a subfolder, with a claim and a copy of its own.
                          The paths in this copy start at the root.
    .metadata             The copy of the newest complete checkpoint, for readers without zeroband.

Only its owner writes a claim, and always whole. It says "saving" before the first byte of data is
overwritten and "saved" after the last, so a crash cannot leave a torn checkpoint that looks
complete. There are no locks, which a frozen island could hold.
"""

import contextlib
import dataclasses
import json
import os
import posixpath
import secrets
import time
import urllib.parse
from dataclasses import dataclass, field
from typing import Any

from fsspec.implementations.local import LocalFileSystem  # type: ignore[import-untyped]
from torch.distributed.checkpoint import filesystem

CLAIM = ".zeroband-claim"
# Safetensors files can lie beside those of torch's own format, so they are claimed separately.
SAFETENSORS_CLAIM = ".zeroband-claim-safetensors"
METADATA = ".metadata"
FIRST_RANKS_METADATA = "__0.metadata"  # Of a save with use_collectives=False.
COPY_FOLDER = ".zeroband"
COPY_MARK = "zeroband-copy-"  # Precedes the save's id in a copy.
EMPTY_CLAIM_SECONDS = 2

CLAIMED, SAVING, SAVED = "claimed", "saving", "saved"
STATELESS = "stateless"  # From a release that wrote only the first three fields, before the data.
DAMAGED = "damaged"


@dataclass(frozen=True)
class Claim:
    island: str | None = None
    index: int | None = None
    save: str = ""  # The id that torch also puts in the metadata.
    state: str = STATELESS
    folder: str = ""  # The last part of the path that the script gave. It outlasts a rename.
    nested: bool = False  # In a subfolder of that path.
    has_metadata: bool = True  # One file for the whole checkpoint.
    time_ns: int = 0
    progress: list[int] = field(default_factory=list)  # The run's round and step.
    island_id: int = 0
    live_ids: list[int] = field(default_factory=list)  # Of the islands in the run at the time.

    def is_behind(self, other: "Claim") -> bool:
        """Steps compare only within one run: a new run may save over a longer one."""
        same_run = self.island_id in other.live_ids or other.island_id in self.live_ids
        return same_run and self.progress < other.progress


@dataclass(frozen=True)
class Checkpoint:
    subfolder: str  # "" for the root.
    claim: Claim
    complete: bool
    time_ns: int


@dataclass(frozen=True)
class Contents:
    checkpoints: list[Checkpoint]
    root_metadata: bytes
    # When a job without an island saved to the root, if its checkpoint is still the one there.
    plain_time_ns: int | None

    def newest(self) -> Checkpoint | None:
        complete = [each for each in self.checkpoints if each.complete]
        ahead = [a for a in complete if not any(a.claim.is_behind(b.claim) for b in complete)]
        return max(ahead, key=lambda each: each.time_ns, default=None)


def subfolder_for(island: str) -> str:
    name = urllib.parse.quote(island, safe="")
    return f"_{name}" if name.startswith(".") else name


class Folder:
    def __init__(self, fs: Any, path: str, claim_name: str) -> None:
        self._fs, self._claim_name = fs, claim_name
        self.path: str = fs._strip_protocol(path).rstrip("/")
        self.name = posixpath.basename(self.path)
        self.is_local = isinstance(fs, LocalFileSystem)
        self.is_safetensors = claim_name == SAFETENSORS_CLAIM

    @staticmethod
    def of(storage: Any, path: Any, claim_name: str) -> "Folder | None":
        """For one of torch's readers or writers. None if its file system is of an unknown kind."""
        own = getattr(storage, "fs", None)
        fs = LocalFileSystem() if type(own) is filesystem.FileSystem else getattr(own, "fs", None)
        if not hasattr(fs, "invalidate_cache"):
            return None
        return Folder(fs, os.fspath(path), claim_name)

    def _at(self, *parts: str) -> str:
        return "/".join([self.path, *filter(None, parts)])

    def exists(self, *parts: str) -> bool:
        self._fs.invalidate_cache()  # Object stores remember listings, and other islands write.
        return bool(self._fs.exists(self._at(*parts)))

    def read(self, *parts: str) -> bytes | None:
        self._fs.invalidate_cache()
        try:
            with self._fs.open(self._at(*parts), "rb") as file:
                return bytes(file.read())
        except (FileNotFoundError, NotADirectoryError):
            return None

    def write(self, data: bytes, *parts: str) -> None:
        """A reader sees the old file or the new one, even after a crash."""
        path = self._at(*parts)
        self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        partial = f"{path}.{secrets.token_hex(8)}.tmp"
        try:
            with self._fs.open(partial, "wb") as file:
                file.write(data)
                if self.is_local:
                    file.flush()
                    os.fsync(file.fileno())
            if self.is_local:
                os.replace(partial, path)
            else:
                self._fs.mv(partial, path)
        except BaseException:
            with contextlib.suppress(OSError):
                self._fs.rm_file(partial)
            raise

    def remove(self, *parts: str) -> None:
        if self.exists(*parts):
            with contextlib.suppress(FileNotFoundError):
                self._fs.rm_file(self._at(*parts))

    def _time_ns(self, *parts: str) -> int:
        try:
            if self.is_local:
                return os.stat(self._at(*parts)).st_mtime_ns
            return int(self._fs.modified(self._at(*parts)).timestamp() * 1e9)
        except (FileNotFoundError, NotImplementedError):
            return 0

    def claim_in(self, subfolder: str) -> Claim | None:
        if (text := self.read(subfolder, self._claim_name)) is None:
            return None
        known = {each.name for each in dataclasses.fields(Claim)}
        try:
            return Claim(**{key: value for key, value in json.loads(text).items() if key in known})
        except (ValueError, AttributeError):
            return Claim(state=DAMAGED)

    def set_claim(self, subfolder: str, claim: Claim) -> None:
        self.write(_encoded(claim), subfolder, self._claim_name)

    def claim_root(self, claim: Claim) -> None:
        """Does nothing if the root is claimed already."""
        if not self.is_local:
            # An object store cannot be trusted to let only one island win, so none owns the root.
            if not self.exists(self._claim_name):
                self.set_claim("", Claim(state=CLAIMED))
            return
        path = self._at(self._claim_name)
        os.makedirs(self.path, exist_ok=True)
        try:
            with open(path, "xb") as file:
                file.write(_encoded(claim))
        except FileExistsError:
            deadline = time.monotonic() + EMPTY_CLAIM_SECONDS  # Its maker is about to fill it.
            while self.read(self._claim_name) == b"" and time.monotonic() < deadline:
                time.sleep(0.01)
        except OSError:
            self.remove(self._claim_name)  # Left empty, as by a full disk, it would never be free.
            raise

    def claims(self) -> dict[str, Claim]:
        """By subfolder. Empty if no island has saved here."""
        if (root := self.claim_in("")) is None:
            return {}
        found = {"": root}
        for entry in self._fs.ls(self.path, detail=True):
            name = posixpath.basename(entry["name"].rstrip("/"))
            if entry["type"] == "directory" and (claim := self.claim_in(name)):
                # The script may keep checkpoints of its own in a subfolder, such as "best".
                by_name = claim.state == STATELESS and name == subfolder_for(claim.island or "")
                if claim.nested or by_name:
                    found[name] = claim
        return found

    def contents(self) -> Contents:
        claims = self.claims()
        while True:  # The root's claim and metadata must be of one moment.
            metadata = (self.read(METADATA) or b"") if claims and not self.is_safetensors else b""
            if claims == (claims := self.claims()):
                break
        plain_time_ns = None
        if metadata and self._is_plain(metadata, claims[""]):
            plain_time_ns = self._time_ns(METADATA)
        checkpoints = []
        for subfolder, claim in claims.items():
            overwritten = not subfolder and plain_time_ns is not None
            complete = not overwritten and self._is_complete(subfolder, claim, metadata)
            time_ns = claim.time_ns or self._time_ns(subfolder, self._claim_name)
            checkpoints.append(Checkpoint(subfolder, claim, complete, time_ns))
        return Contents(checkpoints, metadata, plain_time_ns)

    def _is_plain(self, metadata: bytes, root: Claim) -> bool:
        if COPY_MARK.encode() in metadata or describes(metadata, root) or root.state == DAMAGED:
            return False
        # A stateless claim that is newer than the metadata is that of a save which never ended.
        return root.state != STATELESS or self._time_ns(METADATA) >= self._time_ns(CLAIM)

    def _is_complete(self, subfolder: str, claim: Claim, root_metadata: bytes) -> bool:
        if claim.state in (CLAIMED, SAVING):
            return False
        if claim.state == SAVED and (subfolder or not claim.has_metadata):
            return True
        if not subfolder and self.exists(COPY_FOLDER, METADATA):
            return True
        own = self.read(subfolder, METADATA) if subfolder else root_metadata
        own = own or self.read(subfolder, FIRST_RANKS_METADATA) or b""
        if claim.state == DAMAGED:
            return bool(own) and COPY_MARK.encode() not in own
        return describes(own, claim)

    def neighbours(self, count: int) -> list["Folder"]:
        """The folders beside this one that have changed last."""
        parent = posixpath.dirname(self.path) or "/"
        if not self.is_local or not os.path.isdir(parent):
            return []
        with os.scandir(parent) as entries:
            times = {each.path: each.stat().st_mtime_ns for each in entries if each.is_dir()}
        latest = sorted(times, key=times.__getitem__)[-count:]
        return [Folder(self._fs, path, self._claim_name) for path in latest]


def describes(metadata: bytes, claim: Claim) -> bool:
    """By searching its bytes: another island's metadata is not unpickled unless it is loaded."""
    return bool(claim.save) and claim.save.encode() in metadata


def _encoded(claim: Claim) -> bytes:
    return json.dumps(dataclasses.asdict(claim)).encode()
