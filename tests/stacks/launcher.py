"""Imports a stack once, then forks a rank for each request: imports take longer than the training.

A rank runs its script as `python SCRIPT` or `python -m MODULE` would, with torchrun's variables.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import sys

from tests.stacks.observer import Observer


def _serve():
    """Returns the request in the forked rank. The launcher itself ends with its input."""
    replies = os.fdopen(int(sys.argv[2]), "w", buffering=1)
    importlib.import_module(f"tests.stacks.stand_ins.{sys.argv[1]}")
    importlib.import_module("torch.distributed.checkpoint")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            replies.close()
            return json.loads(line)
        print(child, file=replies)
    sys.exit()


def _run(environment, words, folder, steps, pace):
    os.environ.update(environment)
    os.chdir(folder)
    for descriptor in (1, 2):
        os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    importlib.import_module("tiny").STEPS = steps
    observer = Observer(folder, **pace)
    sys.argv = words
    try:
        if words[0].endswith(".py"):
            runpy.run_path(words[0], run_name="__main__")
        else:
            runpy.run_module(words[0], run_name="__main__", alter_sys=True)
    except SystemExit as ended:  # As at `zeroband stop`.
        if ended.code != 0:
            raise
    observer.finish()


if __name__ == "__main__":
    _run(**_serve())
