"""Which copies between a device and the host need not block."""

import torch
from torch import Tensor


def can_queue_copies(tensor: Tensor) -> bool:
    """Without events, nothing tells when a copy to or from its device has ended."""
    return not tensor.is_cpu and hasattr(getattr(torch, tensor.device.type, None), "Event")
