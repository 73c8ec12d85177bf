"""Islands of real processes that a test drives one command at a time.

A command is a function of the rank's `Script`. It runs on every rank of the island.
"""

import contextlib
import multiprocessing
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import cloudpickle

DEADLINE_SECONDS = 60
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.preload"])
_ports = iter(range(20000 + os.getpid() % 100 * 100, 32000))


class RankError(Exception):
    """A command raised. The text ends with the exception's type and message."""


def free_port(count=1):
    """Below the ephemeral range, so that no outgoing connection takes it meanwhile."""
    while True:
        ports = [next(_ports) for _ in range(count)]
        with contextlib.suppress(OSError):
            for port in ports:
                socket.create_server(("", port)).close()
            return ports[0]


def eventually(condition, what, seconds=DEADLINE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.01)
    return result


def variables(settings):
    return {f"ZEROBAND_{k.upper()}": str(v) for k, v in settings.items() if v is not None}


def command(*words, environment=None, largest_file=None, within=(), **settings):
    """Starts the `zeroband` command. `within` is a command that runs it."""
    limit = ["prlimit", f"--fsize={largest_file}"] if largest_file else []
    return subprocess.Popen(
        [*within, *limit, sys.executable, "-m", "zeroband_ext", *map(str, words)],
        env={**os.environ, **variables(settings), **(environment or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, seconds=2 * DEADLINE_SECONDS):
    """Returns the exit status and the output."""
    try:
        output = process.communicate(timeout=seconds)[0]
    finally:
        process.terminate()
    return process.returncode, output


def read_until(process, pattern):
    """Consumes the output up to the first line that matches."""
    watchdog = threading.Timer(2 * DEADLINE_SECONDS, process.terminate)
    watchdog.start()
    try:
        for line in process.stdout:
            print(line, end="")
            if found := re.search(pattern, line):
                return found
    finally:
        watchdog.cancel()
    raise AssertionError(f"the command never printed {pattern!r}")


def _serve(pipe, environment, log, namespace):
    from benchmarks.wan import enter
    from tests.support.script import Script

    os.environ.update(environment)
    for descriptor in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), descriptor)
    if namespace:
        enter(namespace)
    script = Script()
    sender = ThreadPoolExecutor(1)  # A large reply that nobody reads yet must not stop the rank.
    with contextlib.suppress(EOFError):
        while True:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
            try:
                reply = True, function(script, *args, **kwargs)
            except BaseException:
                reply = False, traceback.format_exc()
            sender.submit(pipe.send_bytes, pickle.dumps(reply))


class Pending:
    def __init__(self, island):
        self._island = island
        self._replies = None

    def collect(self, ranks):
        deadline = time.monotonic() + DEADLINE_SECONDS
        self._replies = []
        for rank in ranks or range(len(self._island.pipes)):
            pipe = self._island.pipes[rank]
            assert pipe.poll(deadline - time.monotonic()), f"{self._island.name} does not answer"
            self._replies.append(pickle.loads(pipe.recv_bytes()))
            if not self._replies[-1][0]:
                deadline = min(deadline, time.monotonic() + 10)
                print(self._replies[-1][1])

    def done(self):
        return self._replies is not None or (
            self._island.queue[0] is self and all(pipe.poll() for pipe in self._island.pipes)
        )

    def of_each_rank(self, ranks=None):
        while self._replies is None:
            earliest = self._island.queue.pop(0)
            earliest.collect(ranks)
            if earliest is not self:
                earliest.of_each_rank()
        for succeeded, value in self._replies:
            if not succeeded:
                raise RankError(value)
        return [value for _, value in self._replies]

    def result(self):
        """Rank 0's, once all have answered."""
        return self.of_each_rank()[0]


class Island:
    def __init__(self, name, ranks, environment, log, namespaces):
        self.name, self._log = name, log
        self.codec = environment.get("ZEROBAND_CODEC", "int8")
        self.pipes, self.processes, self.queue = [], [], []
        log.touch()
        for rank in range(ranks):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            ours, theirs = FORKS.Pipe()
            namespace = namespaces[rank % len(namespaces)] if namespaces else None
            arguments = theirs, {**environment, **own}, log, namespace
            self.processes.append(FORKS.Process(target=_serve, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def start(self, function, *args, **kwargs):
        for pipe in self.pipes:
            pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        self.queue.append(Pending(self))
        return self.queue[-1]

    def do(self, function, *args, **kwargs):
        return self.start(function, *args, **kwargs).result()

    def signal(self, number, rank=None):
        for process in self.processes if rank is None else [self.processes[rank]]:
            if process.is_alive():
                os.kill(process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        for process in self.processes:
            process.join()

    @property
    def log(self):
        return self._log.read_text()

    def clear_log(self):
        self._log.write_text("")

    @property
    def warnings(self):
        """Without the hint about waiting, which depends on the machine's load."""
        return re.findall(r"\[zeroband\] WARNING: (?!hint)(.*)", self.log)

    def await_log(self, pattern):
        return eventually(lambda: re.search(pattern, self.log), f"{self.name} to log {pattern!r}")

    def contributors(self):
        """For each round in the log, the islands whose steps it has."""
        lines = re.findall(r"round (\d+) at step \d+ with (.*?): waited", self.log)
        return {
            int(number): [name for name in names.split(", ") if not name.endswith("(no steps)")]
            for number, names in lines
        }


def together(islands, function, *args, **kwargs):
    """Runs one command on several islands at once, and returns each one's result."""
    pending = [island.start(function, *args, **kwargs) for island in islands]
    return [each.result() for each in pending]


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.settings = {
            "coordinator": self.address,
            "codec": "fp32",
            "sync_every": 3,
            "round_timeout": 45,
        }
        self._islands, self._commands = [], []

    def launch(self, name, ranks=1, namespaces=(), environment=None, **settings):
        """Starts the processes, and no process group."""
        number = len(self._islands)
        given = {
            **variables({"island": name, **self.settings, **settings}),
            "TEST_NAME": name,
            "TEST_STORE": str(self.folder / f"store{number}"),
            **(environment or {}),
        }
        self._islands.append(Island(name, ranks, given, self.folder / f"{number}.log", namespaces))
        return self._islands[-1]

    def island(self, name, /, ranks=1, **settings):
        island = self.launch(name, ranks, **settings)
        island.start(lambda script: script.init())
        return island

    def islands(self, names, ranks=1, **settings):
        """Each is admitted before the next starts, so the first hosts the coordinator."""
        started = []
        for name in names:
            started.append(self.island(name, ranks, **{"min_islands": len(names), **settings}))
            started[-1].queue[-1].result()
        return started

    def command(self, *words, **settings):
        self._commands.append(command(*words, **{**self.settings, **settings}))
        return self._commands[-1]

    def coordinator(self, **settings):
        process = self.command("coordinator", **settings)
        read_until(process, "listening")
        return process

    def kill_all(self):
        for island in self._islands:
            island.signal(signal.SIGSTOP)  # So that none outlives another and goes on alone.
        for island in self._islands:
            island.kill()

    def close(self):
        self.kill_all()
        for island in self._islands:
            print(f"--- {island.name}\n{island.log[-3000:]}")
            for pipe in island.pipes:
                pipe.close()
        for process in self._commands:
            process.kill()
            process.communicate()
