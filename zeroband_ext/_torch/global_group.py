"""Makes the C++ process group over all islands known to torch.distributed."""

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from zeroband_ext import _core
from zeroband_ext._session.process_state import ProcessState
from zeroband_ext._torch import compat, layer


class _RankInGroup(dict[int, int]):
    """torch's map from a rank of the island to its rank in the group, which can change."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__({dist.get_rank(): group.rank()})
        self._group = group

    def __getitem__(self, rank: int) -> int:
        return self._group.rank()


def group_of(process: ProcessState, codec: str) -> dist.ProcessGroup:
    compat.require("global_group")
    session = process.session
    if session.closed:
        raise session.failure("this island has left the run")
    if process.caller is None:
        module = layer.group_module()
        session.core.prepare_for_calls()
        session.wait_for_view(started=True)
        session.mark("started")
        process.caller = module.Caller(session.core.capsule())
    group: dist.ProcessGroup | None = process.groups.get(codec)
    world = c10d._world
    if group is None or group not in world.pg_map:
        group = process.groups[codec] = process.caller.group(getattr(_core.Codec, codec).value)
        assert group is not None
        name = f"zeroband-global-{codec}"
        group._set_group_name(name)  # type: ignore[arg-type]
        c10d._register_process_group(name, group)  # type: ignore[arg-type]
        world.pg_map[group] = ("zeroband", c10d._get_default_store())
        world.pg_names[group] = name  # type: ignore[assignment]
        world.pg_backend_config[group] = "cpu:zeroband,cuda:zeroband"
        world.pg_group_ranks[group] = _RankInGroup(group)
        world.pg_to_tag[group] = f"ptd:{name}"
    return group
