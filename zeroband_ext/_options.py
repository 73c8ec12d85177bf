"""The settings as a script passes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from os import PathLike
from typing import Any


@dataclass(kw_only=True, slots=True)
class Options:
    """Settings for `dist.init_process_group(backend="zeroband", pg_options=Options(...))`.

    Each field is the `ZEROBAND_` variable of the same name, and takes precedence over it. `nccl`
    holds a script's own `ProcessGroupNCCL.Options`.
    """

    coordinator: str | Sequence[str] | None = None
    island_size: int | str | None = None
    token: str | None = field(default=None, repr=False)
    token_file: str | PathLike[str] | None = None
    insecure: bool | None = None
    run: str | None = None
    island: str | None = None
    min_islands: int | None = None
    mode: str | None = None
    tune: str | None = None
    sync_every: int | str | timedelta | None = None
    total_steps: int | None = None
    outer_lr: float | None = None
    outer_momentum: float | None = None
    codec: str | None = None
    overlap: int | None = None
    fragments: int | None = None
    heartbeat_timeout: float | str | timedelta | None = None
    round_timeout: float | str | timedelta | None = None
    port: int | None = None
    advertise: str | None = None
    default: bool | None = None
    replace: bool | None = None
    check: str | None = None
    buffers: str | None = None
    vary_data: bool | None = None
    data_shard: str | None = None
    log: str | None = None
    nccl: Any = None
