"""Follows docs/deploying.md block by block: from a wheel, with no compiler, on three hosts."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support import toy
from tests.support.cluster import eventually
from tests.support.installs import new_environment

pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[1]
PATIENCE_SECONDS = 900
PROGRAMS = ("bash", "mkdir", "openssl", "uname")


def blocks_of(step):
    page = (PROJECT / "docs/deploying.md").read_text()
    section = re.search(rf"^## {step}\. .*?(?=^## )", page, re.DOTALL | re.MULTILINE)[0]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)


class Site:
    def __init__(self, name, namespace, folder, wheel):
        self.name, self.home, self._namespace = name, folder / name, namespace
        self.log = self.home / "log"
        programs = new_environment(self.home / "venv").parent
        for each in PROGRAMS:
            (programs / each).symlink_to(shutil.which(each))
        (programs / "torchrun").write_text(
            f"#!{programs}/python\nfrom torch.distributed.run import main\nmain()\n"
        )
        (programs / "torchrun").chmod(0o755)
        shutil.copy(wheel, self.home)
        shutil.copy(PROJECT / "tests/stacks/scripts/fine_tune.py", self.home / "train.py")
        (self.home / "hosts").write_text(
            f"127.0.0.1 localhost {os.uname()[1]}\n10.77.0.1 a.example.org\n"
        )
        cache = pytest.importorskip("huggingface_hub.constants").HF_HUB_CACHE
        self._environment = [f"HOME={self.home}", f"PATH={programs}", f"HF_HUB_CACHE={cache}"]
        self._environment += ["HF_HUB_OFFLINE=1", "PIP_NO_INDEX=1", "OMP_NUM_THREADS=1"]

    def start(self, block):
        """In a shell that has had step 3."""
        settings = blocks_of(3)[0].replace("site-a", self.name)
        with_hosts = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mount --bind hosts /etc/hosts; exec "$@"',
            "sh",
        ]
        words = [
            "ip",
            "netns",
            "exec",
            self._namespace,
            *with_hosts,
            "env",
            "-i",
            *self._environment,
        ]
        with self.log.open("a") as log:
            return subprocess.Popen(
                [*words, "bash", "-ec", settings + block], cwd=self.home, stdout=log, stderr=log
            )

    def run(self, block):
        """Returns what it prints."""
        earlier = self.log.stat().st_size if self.log.exists() else 0
        status = self.start(block).wait(PATIENCE_SECONDS)
        said = self.log.read_bytes()[earlier:].decode()
        assert status == 0, said
        return said


def kill(job):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in (*psutil.Process(job.pid).children(recursive=True), psutil.Process(job.pid)):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    job.wait()


@pytest.fixture
def wheel():
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba")
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    subprocess.run([PROJECT / "packaging/build-wheels", version], check=True)
    return max(PROJECT.glob(f"dist/*-cp{version.replace('.', '')}-*manylinux_2_28*"))


def test_the_page_leads_to_a_fine_tuned_model(network, wheel, tmp_path, request):
    transformers = pytest.importorskip("transformers")
    from tests.stacks.scripts import fine_tune

    held_out = fine_tune.windows()[: fine_tune.HELD_OUT]

    def validation_loss(source):
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        with torch.no_grad():
            return float(model(held_out, labels=held_out).loss)

    at_the_start = validation_loss(fine_tune.MODEL)
    names = ("site-a", "site-b", "site-c", "laptop")
    *sites, laptop = everyone = [
        Site(name, network.host(number), tmp_path, wheel) for number, name in enumerate(names, 1)
    ]
    a, b, c = sites
    for number in (2, 3, 4):
        network.firewall(number)
    for each in everyone:
        each.run(blocks_of(1)[0])
        each.run("for name in c++ g++ cc gcc clang++; do command -v $name && exit 1; done; true")
    a.run(blocks_of(2)[0])
    for each in everyone[1:]:
        shutil.copy(a.home / "zeroband.token", each.home)
    for site, doctor in [(site, site.start(blocks_of(4)[0])) for site in sites]:
        assert doctor.wait(PATIENCE_SECONDS) == 0, site.log.read_text()

    jobs = {site: site.start(blocks_of(5)[0]) for site in sites}
    request.addfinalizer(lambda: [kill(job) for job in jobs.values()])

    def wait_for(site, pattern):
        def is_logged():
            assert jobs[site].poll() is None, site.log.read_text()[-5000:]
            return re.search(pattern, site.log.read_text())

        eventually(is_logged, f"{site.name} to log {pattern}", PATIENCE_SECONDS)

    with_all = r"round \d+ at step \d+ with (site-.(, |: )){3}waited"
    wait_for(b, with_all)
    eventually(lambda: list(b.home.glob("out/*/trainer_state.json")), "a save", PATIENCE_SECONDS)
    print(status := laptop.run(blocks_of(6)[0]))
    assert len(re.findall(r"loss +site-. +\d", status)) == 3
    assert "site-b and site-c: through the relay" in status

    kill(jobs[b])
    b.log.unlink()
    jobs[b] = b.start(blocks_of(5)[0])
    wait_for(b, with_all)

    print(laptop.run(blocks_of(7)[0]))
    assert jobs[c].wait(PATIENCE_SECONDS) != 0 and "has evicted this name" in c.log.read_text()
    wait_for(b, "takes the run's plan")
    assert json.loads(laptop.run("zeroband status --json"))["plan"]["sync_every"] == 10

    export, stop, load = blocks_of(8)
    print(laptop.run(export), laptop.run(stop))
    assert [jobs[site].wait(PATIENCE_SECONDS) for site in (a, b)] == [0, 0]
    laptop.run(f"python - <<'END'\n{load}END")
    final = load_file(laptop.home / "final/model.safetensors")
    for file in (site.home / f"weights-{rank}.pt" for site in (a, b) for rank in (0, 1)):
        toy.assert_identical(final, dict(torch.load(file)))
    at_the_end = validation_loss(laptop.home / "final")
    shutil.move(laptop.home / "so-far.safetensors", laptop.home / "final/model.safetensors")
    so_far = validation_loss(laptop.home / "final")
    print(f"validation loss: {at_the_start:.3f}, exported {so_far:.3f}, stopped {at_the_end:.3f}")
    assert max(so_far, at_the_end) < at_the_start
