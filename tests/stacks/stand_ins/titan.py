import types

import torch
from torch.distributed.fsdp import FSDPModule

if torch.__version__ < "2.15":
    import tests.stacks.stand_ins.older_torch  # noqa: F401

from torchtitan.tools import utils

utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    set_device=lambda device: None,
    current_device=lambda: 0,
    device_count=lambda: 1,
    synchronize=lambda: None,
    empty_cache=lambda: None,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: types.SimpleNamespace(total_memory=2**30),
    memory_stats=lambda device: {},
    reset_peak_memory_stats=lambda: None,
)
utils.get_local_device = lambda: torch.device("cpu")

import titan_recipes  # noqa: E402, F401
from torchtitan.models.common.attention import attention  # noqa: E402


def _attend(query, key, value, *lengths, scale=None, **options):
    """Causal attention over all the packed documents, in place of a CUDA kernel."""
    heads = (each.transpose(0, 1).float() for each in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=scale)
    return out.transpose(0, 1).to(query.dtype)


def _divide_by(module, factor, set_factor=FSDPModule.set_gradient_divide_factor):
    set_factor(module, factor)
    module.set_force_sum_reduction_for_comms(True)  # Gloo has no PREMUL_SUM.


attention._varlen_attn = _attend
FSDPModule.set_gradient_divide_factor = _divide_by
