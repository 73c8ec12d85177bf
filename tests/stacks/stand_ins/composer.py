import sys
from unittest import mock

import torch
import torch._dynamo
import torchmetrics  # noqa: F401 (It must not see the stand-in for torchvision.)

# Composer imports these for features that are not used here.
_ABSENT = "datasets models models.resnet ops transforms transforms.functional utils"
for _name in ["mcli", "torchvision", *(f"torchvision.{each}" for each in _ABSENT.split())]:
    sys.modules[_name] = mock.MagicMock(__spec__=None, VisionDataset=type("VisionDataset", (), {}))
sys.modules["transformers"] = None  # Composer is older than the release that is installed.

import composer  # noqa: E402, F401

torch.cuda.current_device = lambda: torch.device("cpu")  # It goes to FSDP as the device_id.
