"""Imported once by the fork server, so that each rank starts in milliseconds."""

import gc

import torch._dynamo
import torch.distributed.optim
import torch.distributed.pipelining
import torch.distributed.tensor.parallel  # noqa: F401

import zeroband_ext._api
import zeroband_ext.dropin.lifecycle  # noqa: F401

gc.freeze()
