import contextlib

import accelerate  # noqa: F401
import torch._dynamo  # noqa: F401

with contextlib.suppress(ImportError):  # If it is installed, each rank would import it again.
    import deepspeed  # noqa: F401
