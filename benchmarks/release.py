"""Runs a benchmark against another commit of zeroband, as a baseline."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Row

ROOT = Path(__file__).parent.parent


def _built(commit: str) -> Path:
    """A folder with that commit's package. It is built once, with the tools that are installed."""
    folder = ROOT / "build" / "releases" / commit
    if not any(folder.glob("zeroband_ext/_core.*.so")):
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
        subprocess.run(
            ["tar", "-x", "-C", folder, "--exclude=benchmarks", "--exclude=tests"],
            input=archive,
            check=True,
        )
        subprocess.run(
            [sys.executable, "setup.py", "-q", "build_ext", "-i"], cwd=folder, check=True
        )
    return folder


def measure(name: str, commit: str) -> list[Row]:
    """The benchmark's code is this commit's, and only `zeroband_ext` is the other's."""
    folder = _built(commit)
    paths = {"PYTHONPATH": str(ROOT), "TORCH_EXTENSIONS_DIR": str(folder / "torch-layer")}
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "benchmarks", name, "--out", out]
        # `-m` puts the working folder first on the path.
        subprocess.run(
            command, cwd=folder, env=os.environ | paths, stdout=subprocess.DEVNULL, check=True
        )
        rows: list[Row] = json.loads(Path(out, f"{name}.json").read_text())
    return rows
