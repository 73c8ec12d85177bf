"""The GPUs that a process sees, by the names that the driver's variable takes."""

import itertools
import os

import torch


def variable() -> str:
    on_rocm = torch.version.hip is not None and "HIP_VISIBLE_DEVICES" in os.environ
    return "HIP_VISIBLE_DEVICES" if on_rocm else "CUDA_VISIBLE_DEVICES"


def visible() -> list[str]:
    listed = os.environ.get(variable())
    if listed is None:
        return [str(index) for index in range(torch.cuda.device_count())]
    # The driver reads the list as far as the first entry that is no device.
    words = (word.strip() for word in listed.split(","))
    return list(itertools.takewhile(lambda word: word and not word.startswith("-"), words))
