"""New Python environments that borrow this one's packages, but not zeroband or what builds it."""

import subprocess
import sys
import sysconfig
from pathlib import Path

LEFT_OUT = ("zeroband", "boost", "pybind11", "pip")


def new_environment(folder):
    """Returns its interpreter."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    # Python's own is older than torch wants.
    subprocess.run([folder / "bin/pip", "uninstall", "--quiet", "--yes", "setuptools"], check=True)
    packages = next(folder.glob("lib/*/site-packages"))
    for each in Path(sysconfig.get_paths()["purelib"]).iterdir():
        if not any(word in each.name for word in LEFT_OUT) and not (packages / each.name).exists():
            (packages / each.name).symlink_to(each)
    return folder / "bin/python"
