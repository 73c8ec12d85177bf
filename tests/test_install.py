"""Each way to install, into a new environment that borrows only this one's torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.installs import new_environment

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parent.parent
USE = """
import torch, torch.distributed as dist, sys
dist.init_process_group("zeroband", store=dist.HashStore(), rank=0, world_size=1)
weights, anchor, momentum, update = torch.zeros(4, 1)
torch.ops.zeroband.outer_step_(weights, anchor, momentum, update + 1, 0.5, 0)
print(dist.get_backend(), weights.item(), sys.modules["zeroband_ext"].__file__)
"""


def run(*words, cwd, **environment):
    return subprocess.run(
        [*map(str, words)],
        cwd=cwd,
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture
def clone(tmp_path):
    if not (PROJECT / ".git").exists():
        pytest.skip("needs a git checkout")
    subprocess.run(["git", "clone", "-q", PROJECT, tmp_path / "clone"], check=True)
    return tmp_path / "clone"


@pytest.fixture
def python(tmp_path):
    return new_environment(tmp_path / "venv")


@pytest.mark.parametrize("way", ["folder", "no isolation", "sdist", "wheel", "git"])
def test_an_install_works_away_from_its_source(tmp_path, clone, python, way):
    source = [f"git+file://{clone}" if way == "git" else clone]
    if way in ("sdist", "wheel"):
        built = run(sys.executable, "-m", "build", f"--{way}", cwd=clone)
        assert built.returncode == 0, built.stdout
        source = list(clone.glob("dist/*"))
    elif way == "no isolation":
        run(python, "-m", "pip", "install", "setuptools", "wheel", cwd=tmp_path)
        source.append("--no-build-isolation")
    installed = run(python, "-m", "pip", "install", *source, cwd=tmp_path)
    assert installed.returncode == 0, installed.stdout
    assert " torch-" not in installed.stdout.split("Successfully installed")[-1]
    shutil.rmtree(clone)
    cache = {"TORCH_EXTENSIONS_DIR": str(tmp_path / "cache")}
    stranded = run(python, "-c", USE, cwd=tmp_path, CXX="no-compiler", **cache)
    assert "apt install g++" in stranded.stdout
    assert f"zeroband -0.5 {tmp_path}/venv" in run(python, "-c", USE, cwd=tmp_path, **cache).stdout


def test_what_is_missing_is_named(tmp_path, clone, python):
    (tmp_path / "openssl").mkdir()
    (tmp_path / "openssl/ssl.h").write_text("#error not installed\n")
    for environment, package in (
        ({"CXX": "no-compiler"}, "apt install g++"),
        ({"CXXFLAGS": f"-I{tmp_path}"}, "apt install libssl-dev"),
    ):
        failed = run(python, "-m", "pip", "install", clone, cwd=tmp_path, **environment)
        assert failed.returncode != 0 and package in failed.stdout
