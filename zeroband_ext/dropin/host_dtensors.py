"""Lets a script gather the outer state's DTensors, which lie on the host, over NCCL alone.

Scripts call `full_tensor()` on every DTensor of an optimizer's state. Where the mesh has no backend
for the host, the shard goes to the mesh's device first, as the optimizer's own moments are there.
"""

from typing import Any

from zeroband_ext._session import process_state
from zeroband_ext._torch import compat, private
from zeroband_ext._torch.patching import Function


def install() -> None:
    compat.install(
        "host_dtensors",
        {"redistribute": _redistribute},
        {"torch.distributed.tensor:DTensor.full_tensor": _is_away_from_its_mesh},
    )


def _is_away_from_its_mesh(tensor: Any, *_: Any, **__: Any) -> bool:
    return bool(tensor.is_cpu and tensor.device_mesh.device_type != "cpu")


def _redistribute(original: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    mesh = tensor.device_mesh
    if _is_away_from_its_mesh(tensor) and process_state.current and _lacks_host_backend(mesh):
        tensor = tensor.to(mesh.device_type)
    return original(tensor, *args, **kwargs)


def _lacks_host_backend(mesh: Any) -> bool:
    if mesh.get_coordinate() is None:
        return False
    return any(
        all(device.type != "cpu" for device in private.devices_of(group))
        for group in mesh.get_all_groups()
    )
