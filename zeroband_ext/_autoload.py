"""The `torch.backends` entry point. An exception here would break `import torch` for everyone."""

import functools
import os
import sys
import warnings


@functools.cache
def register() -> None:
    try:
        import torch.distributed

        from zeroband_ext._torch import ops

        ops.define()
        if torch.distributed.is_available():
            from zeroband_ext.dropin import backend
            from zeroband_ext.dropin.after_import import after_import

            backend.register()
            after_import("torch.distributed.checkpoint", _follow_shared_folders)
    except Exception as error:
        warnings.warn(
            f"the zeroband backend could not be registered with this torch: {error!r}; "
            "run `zeroband doctor`",
            stacklevel=2,
        )


def _follow_shared_folders(_: object) -> None:
    try:
        from zeroband_ext.dropin import folders

        folders.install_for_any_job()
    except Exception as error:
        warnings.warn(
            f"zeroband cannot follow checkpoint folders with this torch: {error!r}; "
            "run `zeroband doctor`",
            stacklevel=2,
        )


def register_if_skipped() -> None:
    """Makes `import zeroband_ext` enough where torch does not run the entry point."""
    torch = sys.modules.get("torch")
    if torch is not None and getattr(torch.__spec__, "_initializing", False):
        return
    if torch is not None or os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        register()
