import accelerate  # noqa: F401
import torch._dynamo  # noqa: F401
