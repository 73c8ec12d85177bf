"""What `zeroband export` and one rank say to each other, over a connection of the core's.

A message is JSON, after its length. docs/protocol.md lists them.
"""

import json
import struct
import time
from collections.abc import Callable
from typing import Any

from zeroband_ext import _core

LENGTH = struct.Struct("<Q")
MAX_MESSAGE_BYTES = 64 << 20
BLOCK_BYTES = 4 << 20
POLL_SECONDS = 0.1
# The script may have to wait while a rank is pinned, so the command gets this long to answer.
PIN_SECONDS = 5

Json = dict[str, Any]


class ExportError(RuntimeError):
    """The model cannot be had from this island as it is now."""

    def __init__(self, text: str, lasting: bool = False) -> None:
        super().__init__(text)
        self.lasting = lasting  # Another try, or another island, would fare no better.


class Wire:
    """Raises ConnectionError once nothing has moved for `seconds`, or `is_wanted` turns false."""

    def __init__(self, stream: _core.Stream, seconds: float, is_wanted: Callable[[], bool]) -> None:
        self._stream = stream
        self._seconds = seconds
        self._is_wanted = is_wanted

    def _move(
        self, move: Callable[[memoryview, float], int], rest: memoryview, seconds: float
    ) -> None:
        moved_at = time.monotonic()
        while rest:
            if not self._is_wanted():
                raise ConnectionAbortedError("the export was given up")
            if count := move(rest, POLL_SECONDS):
                rest, moved_at = rest[count:], time.monotonic()
            elif time.monotonic() - moved_at > seconds:
                raise ConnectionError(f"nothing has crossed the connection for {seconds:.0f} s")

    def write(self, data: memoryview) -> None:
        self._move(self._stream.write, data, self._seconds)

    def read(self, into: memoryview, seconds: float | None = None) -> None:
        self._move(self._stream.read, into, seconds or self._seconds)

    def send(self, **message: Any) -> None:
        text = json.dumps(message, separators=(",", ":")).encode()
        self.write(memoryview(LENGTH.pack(len(text)) + text))

    def receive(self, seconds: float | None = None) -> Json:
        """Raises the other end's error."""
        self.read(memoryview(header := bytearray(LENGTH.size)), seconds)
        if (length := LENGTH.unpack(header)[0]) > MAX_MESSAGE_BYTES:
            raise ConnectionError("a message is too long")
        self.read(memoryview(text := bytearray(length)), seconds)
        message: Json = json.loads(text)
        if "error" in message:
            raise ExportError(message["error"], message["lasting"])
        return message

    def close(self) -> None:
        self._stream.close()
