import contextlib

import datasets  # noqa: F401
import peft  # noqa: F401
from transformers import LlamaForCausalLM, Trainer  # noqa: F401
from trl import SFTTrainer  # noqa: F401

with contextlib.suppress(ImportError):  # If it is installed, each rank would import it again.
    import deepspeed  # noqa: F401
