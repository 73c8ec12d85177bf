"""The doctor's check of this machine's install."""

import importlib.metadata
import os
import socket
from collections.abc import Iterator

from zeroband_ext import __version__
from zeroband_ext.cli.findings import FAIL, NOTE, OK, Finding

NO_BBR = (
    "TCP may not use BBR, which is faster on long links: `modprobe tcp_bbr`, and add bbr to the "
    "sysctl net.ipv4.tcp_allowed_congestion_control"
)


def check() -> Iterator[Finding]:
    import torch
    import torch.distributed as dist

    from zeroband_ext._torch import compat

    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    known = compat.TESTED[0] <= version <= compat.TESTED[1]
    caveat = "" if known else f"; zeroband supports {compat.tested()}"
    yield OK if known else FAIL, f"zeroband {__version__} with torch {torch.__version__}{caveat}"
    yield from _check_names()
    if compat.problems("groups"):
        return
    entry_points = importlib.metadata.entry_points(group="torch.backends", name="zeroband")
    if not entry_points or "zeroband" not in dist.Backend.backend_list:
        yield FAIL, "torch does not load the backend: run `pip install .` in the project's folder"
        return
    yield _check_layer()
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    yield OK, f"inside an island: {f'NCCL on {gpus} GPUs, and ' if gpus else ''}Gloo"
    yield _check_gloo()
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        yield OK, "TCP may use BBR"
    except OSError:
        yield NOTE, NO_BBR


def _check_layer() -> Finding:
    import torch

    from zeroband_ext._torch import layer

    try:
        layer.group_module()
        weights, anchor, momentum, update = torch.zeros(4, 1)
        torch.ops.zeroband.outer_step_(weights, anchor, momentum, update + 1, 0.5, 0)
    except layer.NoCompilerError:
        return NOTE, (
            "there is no C++ compiler. Training and the commands need none; only global_group() "
            "and torch.ops.zeroband.outer_step_ do: `apt install g++ python3-dev`"
        )
    except (RuntimeError, ImportError, OSError) as error:
        return FAIL, str(error)
    return OK if weights.item() == -0.5 else FAIL, "the C++ layer for this torch is built, and ran"


def _check_names() -> Iterator[Finding]:
    from zeroband_ext._torch import compat

    for key, feature in compat.FEATURES.items():
        names = "".join(f"\n       {name}" for name in feature.names)
        if compat.problems(key):
            yield FAIL, compat.explain(key) + names
        else:
            yield OK, f"torch has what it takes to {feature.purpose}:{names}"


def _check_gloo() -> Finding:
    from zeroband_ext.dropin.gloo_interface import VARIABLE, name_is_usable

    if chosen := os.environ.get(VARIABLE):
        present = [name for _, name in socket.if_nameindex()]
        if {*chosen.split(",")} <= {*present}:
            return OK, f"between an island's nodes, Gloo uses {chosen} ({VARIABLE})"
        return FAIL, f"{VARIABLE} is {chosen!r}, and this machine has {', '.join(present)}"
    if name_is_usable():
        return OK, f"Gloo can listen at this machine's name; {VARIABLE} chooses another interface"
    return NOTE, (
        "this machine's name resolves to loopback or not at all, where other nodes cannot reach "
        'Gloo. The backend "zeroband" takes the interface that leads to MASTER_ADDR; a script '
        f'that names "gloo" needs {VARIABLE}'
    )
