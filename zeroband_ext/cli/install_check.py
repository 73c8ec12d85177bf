"""The doctor's check of this machine's install."""

import importlib.metadata
import socket
from collections.abc import Iterator

from zeroband_ext import __version__
from zeroband_ext.cli.findings import FAIL, NOTE, OK, Finding

SUPPORTED_TORCH = ((2, 11), (2, 14))
NO_BBR = (
    "TCP may not use BBR, which is faster on long links: `modprobe tcp_bbr`, and add bbr to the "
    "sysctl net.ipv4.tcp_allowed_congestion_control"
)


def check() -> Iterator[Finding]:
    import torch
    import torch.distributed as dist

    from zeroband_ext import _torch_layer

    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    known = SUPPORTED_TORCH[0] <= version <= SUPPORTED_TORCH[1]
    caveat = "" if known else "; zeroband supports 2.11 to 2.14"
    yield OK if known else FAIL, f"zeroband {__version__} with torch {torch.__version__}{caveat}"
    entry_points = importlib.metadata.entry_points(group="torch.backends", name="zeroband")
    if not entry_points or "zeroband" not in dist.Backend.backend_list:
        yield FAIL, "torch does not load the backend: run `pip install .` in the project's folder"
        return
    try:
        _torch_layer.group_module()
        weights, anchor, momentum, update = torch.zeros(4, 1)
        torch.ops.zeroband.outer_step_(weights, anchor, momentum, update + 1, 0.5, 0)
    except (RuntimeError, ImportError, OSError) as error:
        yield FAIL, str(error)
        return
    yield OK if weights.item() == -0.5 else FAIL, "the C++ layer for this torch is built, and ran"
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    yield OK, f"inside an island: {f'NCCL on {gpus} GPUs, and ' if gpus else ''}Gloo"
    try:
        with socket.socket() as probe:
            probe.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
        yield OK, "TCP may use BBR"
    except OSError:
        yield NOTE, NO_BBR
