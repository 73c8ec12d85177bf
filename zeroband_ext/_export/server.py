"""A rank's end of `zeroband export`. It works on a thread of its own, while the script trains."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zeroband_ext import _core
from zeroband_ext._config.log import rank_log, size_text
from zeroband_ext._export.pieces import Inventory, Piece
from zeroband_ext._export.tensors import bytes_of
from zeroband_ext._export.wire import BLOCK_BYTES, PIN_SECONDS, POLL_SECONDS, ExportError, Wire
from zeroband_ext._session.process_state import ProcessState
from zeroband_ext._training import host_memory
from zeroband_ext._training.trainer import Trainer

# Other ranks may have to wait while this one ends its step, or the outer step.
CHANGE_SECONDS = 30
# The export leaves the link to a round that the script waits for, but still sends a block so often.
LONGEST_PAUSE_SECONDS = 2
CHANGED = "the script has changed which tensors it trains"


def _on_host(piece: Piece, copy: bool) -> Tensor:
    if piece.nbytes == 0:
        return torch.empty(0, dtype=piece.dtype, device="cpu")
    values = piece.read()
    return values.to("cpu", piece.dtype, copy=copy).contiguous()


def _wait_for_devices(trainer: Trainer) -> None:
    """The script may have queued its writes on any stream."""
    for device in {each.device for each in trainer.structure.parameters if not each.is_cpu}:
        if device.type != "meta":
            torch.accelerator.synchronize(device)


class ExportServer:
    def __init__(self, process: ProcessState) -> None:
        self._process, self._session = process, process.session
        self._turn = threading.Lock()  # A rank makes one copy at a time.
        self._threads: list[threading.Thread] = []
        process.session.on_poll(self._accept)

    def _accept(self) -> None:
        self._threads = [each for each in self._threads if each.is_alive()]
        if (stream := self._session.core.take_export()) is not None:
            self._threads.append(
                threading.Thread(
                    target=self._serve, args=(stream,), name="zeroband-export", daemon=True
                )
            )
            self._threads[-1].start()

    def stop(self) -> None:
        """Once the session is closed. A thread that is within torch at exit aborts the process."""
        for thread in self._threads:
            thread.join()

    def _is_wanted(self) -> bool:
        return not self._session.closed

    def _serve(self, stream: _core.Stream) -> None:
        wire = Wire(stream, self._session.settings.round_timeout, self._is_wanted)
        with contextlib.closing(wire), contextlib.suppress(ConnectionError):
            try:
                stop = wire.receive(PIN_SECONDS)["stop"]
                wire.send(here=True)
                if not self._turn.acquire(timeout=PIN_SECONDS):
                    raise ExportError("it is serving another export")
                try:
                    self._export(wire, stop)
                finally:
                    self._turn.release()
            except ConnectionError:
                raise
            except Exception as error:  # Nothing that goes wrong here may reach the script.
                rank_log.debug("an export has failed", exc_info=True)
                wire.send(error=str(error), lasting=getattr(error, "lasting", False))

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition() and self._is_wanted() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 10)
        return condition()

    def _export(self, wire: Wire, stop: int) -> None:
        session = self._session
        is_still = functools.partial(self._stands_still, stop) if stop else None
        if is_still and not self._wait_until(is_still, CHANGE_SECONDS):
            raise ExportError("it has not come to the last round")
        trainer = self._process.trainer
        if trainer is None or not trainer.joined:
            raise ExportError("it has not begun to train")
        inventory = Inventory(trainer, is_still)
        described = [piece.describe() for piece in inventory.pieces]
        wire.send(pieces=described, names=inventory.names, notes=inventory.notes)
        pieces = [inventory.pieces[index] for index in wire.receive()["pieces"]]
        copied = sum(piece.nbytes for piece in pieces if piece.is_steady is None)
        # Other ranks on this host copy their parts too, and the script needs room as well.
        needed = copied * session.ranks_here
        if needed > (room := host_memory.available()) * 0.9:
            raise ExportError(
                f"a copy of its model needs {size_text(needed)} of host memory, and "
                f"{size_text(room)} is free. Export a checkpoint, or use `zeroband stop`"
            )
        with session.gate.pin() as changes:
            wire.send(changes=changes)
            changes = max(changes, wire.receive(PIN_SECONDS)["changes"])
            if not session.gate.reach(changes, CHANGE_SECONDS):
                raise ExportError("its script is stuck within a step")
            if self._process.trainer is not trainer or not inventory.is_current:
                raise ExportError(CHANGED)
            if session.is_behind():
                raise ExportError("it has fallen behind the run, and is catching up")
            version = trainer.schedule.version
            _wait_for_devices(trainer)
            copies = [None if piece.is_steady else _on_host(piece, copy=True) for piece in pieces]
        wire.send(state=version.id, round=version.round, step=version.step)
        self._send(wire, pieces, copies)

    def _stands_still(self, stop: int) -> bool:
        return self._session.standing_still_for == stop

    def _send(self, wire: Wire, pieces: Sequence[Piece], copies: list[Tensor | None]) -> None:
        for index, piece in enumerate(pieces):
            values, copies[index] = copies[index], None
            values = _on_host(piece, copy=False) if values is None else values
            data = bytes_of(values)
            for start in range(0, len(data), BLOCK_BYTES):
                self._wait_until(lambda: not self._session.waits_for_link, LONGEST_PAUSE_SECONDS)
                wire.write(data[start : start + BLOCK_BYTES])
            if piece.is_steady and not piece.is_steady():
                raise ExportError(f"{piece.names[0]} has begun to change")
            wire.send(sent=index)
