import os

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed.comm.torch
import torch._inductor.compile_fx
import torch.utils.cpp_extension  # noqa: F401

# Its all-reduce through shared memory must be compiled, and bypasses the process group.
deepspeed.comm.torch.build_shm_op = lambda: None
