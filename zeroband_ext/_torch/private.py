"""Access to torch's private names. `compat` lists each of them under the feature that needs it.

Nothing is looked up at import, so a name that torch has dropped fails only the code that uses it.
"""

import operator
import sys
from collections.abc import Callable, Collection, Iterable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

# The attributes under which torch's wrappers keep the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

F = TypeVar("F", bound=Callable[..., Any])


def disable_dynamo(function: F) -> F:
    """Like `torch.compiler.disable`, but Dynamo is not imported until the first call."""
    return cast(F, torch._disable_dynamo(function))


# Tensors and autograd.


# A counter that rises at each write in place. No Python function, as it is read at every step.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")


def local_tensor(dtensor: Any) -> Tensor:
    local: Tensor = dtensor._local_tensor
    return local


def local_box(dtensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The offset and size of this rank's shard in the whole tensor."""
    chunk = dtensor.__create_chunk_list__()[0]
    return tuple(chunk.offsets), tuple(chunk.sizes)


def tree_leaves(tree: Any) -> list[Any]:
    return torch.utils._pytree.tree_leaves(tree)


def tree_map_only(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(kind, function, tree)


def backward_pass() -> int | None:
    """A number for the backward pass that this thread is in."""
    number: int = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Modules and optimizers. A module that is still being made, or failed to be, lacks its tables.


def children(module: nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = vars(module).get("_modules", {})
    return found


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Without those of its children. A value may be None."""
    found: dict[str, Any] = vars(module).get("_parameters", {})
    return found


def parameters_in(roots: Iterable[nn.Module]) -> list[Tensor]:
    """With repeats and without names, which is several times faster than `parameters()`."""
    found: list[Tensor] = []
    waiting: list[nn.Module | None] = list(roots)
    seen = set()
    while waiting:
        module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            found += [each for each in module._parameters.values() if each is not None]
            waiting += module._modules.values()
    return found


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def non_persistent_buffers(module: nn.Module) -> Collection[str]:
    return getattr(module, "_non_persistent_buffers_set", ())


def customises_state_dict(module: nn.Module) -> bool:
    """In a way that is not torch's own."""
    methods = ("state_dict", "_save_to_state_dict", "get_extra_state")
    functions = [getattr(type(module), name) for name in methods]
    functions += module._state_dict_hooks.values()
    homes = (getattr(getattr(each, "func", each), "__module__", "") or "" for each in functions)
    return not all(home.startswith("torch.") for home in homes)


def is_live_ddp(ddp: Any) -> bool:
    """False if it is half made, or left over from a process group that has been destroyed."""
    groups = dist.distributed_c10d._world.pg_group_ranks
    return "reducer" in vars(ddp) and ddp.process_group in groups


def ddp_parameters(ddp: Any) -> list[Tensor]:
    found: list[Tensor] = ddp._module_parameters
    return found


def step_post_hooks(optimizer: torch.optim.Optimizer) -> Any:
    """The optimizer's own OrderedDict, by the id of each hook's handle."""
    return optimizer._optimizer_step_post_hooks


# Data.


def reseed_workers(loader_iterator: Any, change: Callable[[int], int]) -> None:
    loader_iterator._base_seed = change(loader_iterator._base_seed)


def set_num_samples(random_sampler: Any, count: int) -> None:
    random_sampler._num_samples = count


# Checkpoints.


def staged_copies(stager: Any) -> Any:
    """The stager's own table of its copies, by the identity of weakly held source storages."""
    return stager._cached_storage_mapping


def safe_globals() -> dict[str, Any]:
    """By their dotted names, the classes and functions that `weights_only` lets a pickle use."""
    unpickler = torch._weights_only_unpickler
    return {**unpickler._get_allowed_globals(), **unpickler._get_user_allowed_globals()}


# Process groups.


def default_group() -> "dist.ProcessGroup":
    return dist.distributed_c10d._get_default_group()


def set_default_group(group: "dist.ProcessGroup") -> None:
    """With the records that `destroy_process_group` needs in order to remove it."""
    dist.distributed_c10d._update_default_pg(group)
    dist.distributed_c10d._world.pg_group_ranks[group] = {}


def group_table() -> dict[Any, tuple[Any, Any]]:
    """torch's own map from each group to the name of its backend and its store."""
    return dist.distributed_c10d._world.pg_map


def default_to_gloo(group: "dist.ProcessGroup") -> None:
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)


def devices_of(group: Any) -> list[torch.device]:
    """The types of device for which the group has a backend."""
    return list(group._device_types)


def is_backend_options(options: Any) -> bool:
    return isinstance(options, torch._C._distributed_c10d.Backend.Options)


def set_env_rendezvous(handler: Callable[..., Any]) -> None:
    sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers["env"] = handler


def create_store(host: str, port: int, rank: int, size: int, timeout: timedelta) -> "dist.Store":
    """The store that the `env://` rendezvous would make."""
    rendezvous = sys.modules["torch.distributed.rendezvous"]
    store: dist.Store = rendezvous._create_c10d_store(host, port, rank, size, timeout)
    return store
