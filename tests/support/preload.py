"""Imported once by the fork server, so that each rank starts in milliseconds."""

import encodings.idna  # noqa: F401
import gc

import pytest  # noqa: F401
import torch._dynamo
import torch.distributed.optim
import torch.distributed.pipelining
import torch.distributed.tensor.parallel
import torch.testing._comparison
import torch.utils.serialization  # noqa: F401

import benchmarks.wan  # noqa: F401
import tests.support.checkpointing
import tests.support.script  # noqa: F401
import zeroband_ext._api
import zeroband_ext.dropin.lifecycle  # noqa: F401
from tests.support import story, toy
from zeroband_ext._torch import compat

for feature in compat.FEATURES:
    compat.problems(feature)
toy.patterns(story.BALLAST)
gc.freeze()
