"""The stand-in accelerator's streams and events: queues of Python calls, run as late as CUDA may.

A lazy stream runs its work only when something waits for it, and only that far. An eager one runs
it at once. Either order is one that a GPU may take, so code with all its waits cannot tell them
apart.
"""

import collections
import dataclasses
import threading
import time

import torch

NAME = "standin"
# For each order, whether the default stream is eager, and whether the others are.
ORDERS = {
    "lazy": (False, False),  # Shows a host that reads too early, or reuses a copy's source.
    "default_first": (True, False),  # Shows a default stream that does not wait for another.
    "side_first": (False, True),  # Shows another stream that does not wait for the default one.
    "eager": (True, True),  # Shows a copy that is queued before the host is done with its memory.
}
# A loop that polls must end, so a stream catches up at this many queries.
POLLS = 20
LOOK_SECONDS = 0.002
LOOKS = 1000

lock = threading.RLock()
_order = ORDERS["lazy"]
_streams = []
_current = threading.local()


@dataclasses.dataclass
class Counts:
    bytes_down: int = 0  # From the device to the host.
    bytes_up: int = 0
    blocking_copies: int = 0
    synchronisations: int = 0  # Every wait of the host for the device, blocking copies included.


counts = collections.defaultdict(Counts)  # By thread.


def own_counts():
    return counts[threading.current_thread()]


def set_order(name):
    global _order
    with lock:
        _finish_all()
        _order = ORDERS[name]


def _finish_all():
    for stream in _streams:
        stream.run_all()


def _main_thread_sleeps():
    with open(f"/proc/self/task/{threading.main_thread().native_id}/stat") as status:
        return status.read().rpartition(")")[2].split()[0] == "S"


def _let_the_main_thread_run_ahead(done):
    """A helper thread's wait would else run the work at once, and hide the main thread's races."""
    if threading.current_thread() is threading.main_thread():
        return
    idle, seen = 0, None
    for _ in range(LOOKS):
        if done() or idle == 3:
            return
        time.sleep(LOOK_SECONDS)
        queued = sum(stream.queued for stream in _streams)
        idle = idle + 1 if queued == seen and _main_thread_sleeps() else 0
        seen = queued


def _host_waits(stream, position):
    own_counts().synchronisations += 1
    _let_the_main_thread_run_ahead(lambda: stream.done >= position)
    stream.run_until(position)


class Stream:
    def __init__(self, device=None, *, priority=0):
        self.device, self.priority = torch.device(NAME, 0), priority
        self.queued = self.done = self._polls = 0
        self._work = collections.deque()
        self.freed = collections.deque()  # Finalisers add to it, and they may not take the lock.
        with lock:
            self.stream_id = len(_streams)
            _streams.append(self)

    def submit(self, work):
        with lock:
            while self.freed:
                self._work.append(self.freed.popleft())
                self.queued += 1
            self._work.append(work)
            self.queued += 1
            if _order[self.stream_id > 0]:
                self.run_all()
            return self.queued

    def run_until(self, position):
        # Whatever modes the waiting thread is in must not change work that is already queued.
        with lock, torch._C._InferenceMode(True), torch._C._DisableAutocast():
            while self.done < position:
                try:
                    self._work.popleft()()
                finally:
                    self.done += 1
                    self._polls = 0

    def run_all(self):
        self.run_until(self.queued)

    def has_reached(self, position):
        if self.done < position:
            self._polls += 1
            if self._polls >= POLLS:
                self.run_until(position)
        return self.done >= position

    def query(self):
        return self.has_reached(self.queued)

    def synchronize(self):
        _host_waits(self, self.queued)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def is_capturing(self):
        return False

    def __enter__(self):
        vars(_current).setdefault("outer", []).append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(_current.outer.pop())


class Event:
    """It stands for its latest record. One that was never recorded has happened."""

    def __init__(self, device=None, *, enable_timing=False, blocking=False, interprocess=False):
        self.device, self._timed = torch.device(NAME, 0), enable_timing
        self._mark, self._time = (default_stream(), 0), []

    def record(self, stream=None):
        stream, moment = stream or current_stream(), []
        self._mark = stream, stream.submit(lambda: moment.append(time.perf_counter()))
        self._time = moment

    def wait(self, stream=None):
        source, position = self._mark  # A later record does not move a wait that is queued.
        (stream or current_stream()).submit(lambda: source.run_until(position))

    def query(self):
        stream, position = self._mark
        return stream.has_reached(position)

    def synchronize(self):
        _host_waits(*self._mark)

    def elapsed_time(self, end):
        if not (self._timed and end._timed and self._time and end._time):
            raise RuntimeError("both events must have enable_timing=True, and have completed")
        return (end._time[0] - self._time[0]) * 1000


def default_stream(device=None):
    with lock:
        return _streams[0] if _streams else Stream()


def current_stream(device=None):
    """Each thread has its own, and starts on the default stream."""
    return getattr(_current, "stream", None) or default_stream()


def set_stream(stream):
    _current.stream = stream


def synchronize(device=None):
    own_counts().synchronisations += 1
    _finish_all()
