"""Train one PyTorch model across datacenters: `dist.init_process_group(backend="zeroband")`.

Nothing here has to be imported. These names are for scripts that want more control.
"""

import importlib
from typing import TYPE_CHECKING, Any

from zeroband_ext import _autoload

if TYPE_CHECKING:
    from zeroband_ext._api import DiLoCo, global_group, report, status, sync
    from zeroband_ext._options import Options

__version__ = "0.1.0"
__all__ = ["DiLoCo", "Options", "global_group", "report", "status", "sync"]


def __getattr__(name: str) -> Any:
    # Lazily: every `import torch` imports this package, and the command line needs no torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "_options" if name == "Options" else "_api"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


_autoload.register_if_skipped()
