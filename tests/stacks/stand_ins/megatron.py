import functools
import sys
import types

import torch
import torch._dynamo


class FusedAdam(torch.optim.Optimizer):
    """Keeps its step in the group, as Apex's does. With torch's Adam, Megatron cannot resume."""

    def __init__(self, params, adam_w_mode=True, **defaults):
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            beta1, beta2 = group["betas"]
            for weights in group["params"]:
                state = self.state[weights]
                mean = state.setdefault("exp_avg", torch.zeros_like(weights))
                square = state.setdefault("exp_avg_sq", torch.zeros_like(weights))
                mean.lerp_(weights.grad, 1 - beta1)
                square.lerp_(weights.grad.square(), 1 - beta2)
                spread = (square / (1 - beta2**step)).sqrt() + group["eps"]
                weights.mul_(1 - group["lr"] * group["weight_decay"])
                weights.addcdiv_(mean, spread, value=-group["lr"] / (1 - beta1**step))


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _type(tensor, *args, own=torch.Tensor.type, **kwargs):
    """Megatron tells dtypes apart by names such as torch.cuda.FloatTensor."""
    found = own(tensor, *args, **kwargs)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


sys.modules["apex"] = types.ModuleType("apex")
sys.modules["apex.optimizers"] = types.ModuleType("apex.optimizers")
vars(sys.modules["apex.optimizers"]).update(FusedAdam=FusedAdam, FusedSGD=torch.optim.SGD)

import megatron.core.distributed  # noqa: E402
import megatron.core.optimizer  # noqa: E402, F401

torch.tensor, torch.zeros = _on_cpu(torch.tensor), _on_cpu(torch.zeros)
torch.Tensor.type = _type
torch.cuda.current_device = lambda: "cpu"
torch.cuda.is_current_stream_capturing = lambda: False
