import lightning  # noqa: F401
import torch._dynamo  # noqa: F401
import torchdata.stateful_dataloader  # noqa: F401
