"""For the features that only read torch's private names: where a script's use of each shows.

With a torch that fits the table, nothing here changes anything.
"""

from typing import Any

from zeroband_ext._session import process_state
from zeroband_ext._torch import compat

WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:CheckpointWrapper"


def install() -> None:
    for feature, path in (
        ("ddp", "torch.nn.parallel:DistributedDataParallel.forward"),
        ("fsdp1", f"{compat.FSDP1}:FullyShardedDataParallel.forward"),
        ("compiled_names", "torch._dynamo.eval_frame:OptimizedModule.__call__"),
        ("checkpointed_names", f"{WRAPPER}.forward"),
    ):
        compat.install(feature, {}, {path: None})
    compat.install("grad_scaler", {}, {"torch.amp:GradScaler.step": _averages_gradients})
    compat.install("dtensor", {}, {f"{compat.OPTIMIZER}.add_param_group": _has_dtensors})


def _averages_gradients(scaler: Any, *_: Any, **__: Any) -> bool:
    assert process_state.current is not None
    return scaler.is_enabled() and process_state.current.session.settings.mode != "diloco"


def _has_dtensors(_: Any, param_group: Any) -> bool:
    given = param_group["params"]
    if hasattr(given, "__next__"):
        given = param_group["params"] = list(given)
    listed = given if isinstance(given, list | tuple) else [given]
    tensors = (each[1] if isinstance(each, tuple) else each for each in listed)
    return any(hasattr(each, "device_mesh") for each in tensors)
