"""The Slurm and Kubernetes files in examples/, as far as one machine can check them."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from safetensors.torch import load_file

from tests.support.cluster import eventually, free_port, variables
from tests.support.commands import succeeds, survey
from zeroband_ext._config import settings

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_kubernetes_file_fits_its_schema_and_itself(tmp_path, monkeypatch):
    text = (EXAMPLES / "island.yaml").read_text()
    on_the_host = text.replace("# hostNetwork", "hostNetwork").replace("# dnsPolicy", "dnsPolicy")
    for variant in (text, on_the_host):
        service, job = yaml.safe_load_all(variant)
        for each in (service, job):
            assert kubernetes_validate.validate(each, "1.31", strict=True)
    pod = job["spec"]["template"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"] and pod["spec"]["hostNetwork"]
    [container] = pod["spec"]["containers"]
    assert f"--nnodes={job['spec']['completions']}" in container["args"]
    first_pod = f"{job['metadata']['name']}-0.{pod['spec']['subdomain']}"
    assert f"--master-addr={first_pod}" in container["args"]
    assert pod["spec"]["subdomain"] == service["metadata"]["name"]
    for each in container["env"]:
        monkeypatch.setenv(each["name"], each.get("value", "0"))
    monkeypatch.setenv("ZEROBAND_TOKEN_FILE", str(tmp_path / "token"))
    (tmp_path / "token").write_text("secret")
    assert settings.resolve().island == "site-b"
    pod["spec"]["restartPolicies"] = "Never"
    with pytest.raises(kubernetes_validate.ValidationError, match="restartPolicies"):
        kubernetes_validate.validate(job, "1.31", strict=True)


CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
MpiDefault=none
KillWait=5
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={first} CPUs=128 Gres=gpu:16
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={second} CPUs=128 Gres=gpu:16
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@pytest.fixture
def slurm(tmp_path):
    """Two nodes on this machine, which claim to have what the recipe asks for."""
    if os.getuid() != 0 or not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("needs root, and `apt install slurm-wlm`")
    (folder := tmp_path / "slurm").mkdir()
    port, host = free_port(3), socket.gethostname().split(".")[0]
    (folder / "slurm.conf").write_text(
        CONFIGURATION.format(host=host, folder=folder, port=port, first=port + 1, second=port + 2)
    )
    for number in range(16):
        (folder / f"gpu{number}").touch()
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-15]\n")
    (folder / "munge.key").write_bytes(os.urandom(64))
    environment = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"

    def run(*words, **more):
        return subprocess.check_output(words, env=environment | more, cwd=tmp_path, text=True)

    files = (
        f"--{k}={folder}/munge.{k.split('-')[0]}"
        for k in ("socket", "key-file", "pid-file", "seed-file")
    )
    daemons = [subprocess.Popen(["munged", "--foreground", "--force", *files])]
    eventually((folder / "munge.socket").exists, "munge")
    for words in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "n1"], ["slurmd", "-D", "-N", "n2"]):
        daemons.append(subprocess.Popen(words, env=environment))
    try:
        eventually(lambda: run("sinfo", "-h", "-o", "%D %T") == "2 idle\n", "idle nodes")
        yield run
        run("scancel", "--user", getpass.getuser())
        eventually(lambda: not run("squeue", "-h"), "the jobs to end")
    finally:
        for daemon in reversed(daemons):
            daemon.terminate()
            daemon.wait()
        for log in tmp_path.glob("slurm-*.out"):
            print(f"--- {log.name}\n{log.read_text()[-3000:]}")


@pytest.mark.slow
def test_two_slurm_jobs_are_two_islands_and_one_is_requeued(slurm, cluster, tmp_path):
    (tmp_path / "token").write_text("secret")
    cluster.settings = {"coordinator": cluster.address, "token_file": tmp_path / "token"}
    cluster.coordinator()
    script = [EXAMPLES / "ddp.py", "--steps", "100000", "--out", "runs/{island}"]
    environment = {**variables(cluster.settings), "RANKS_PER_NODE": "1"}
    jobs = [
        slurm("sbatch", "--parsable", EXAMPLES / "island.sbatch", *script, **environment).strip()
        for _ in range(2)
    ]

    def training():
        return {(i["name"], i["ranks"]) for i in survey(cluster)["islands"] if i["steps"] > 30}

    both = {(f"test-{job}", 2) for job in jobs}
    eventually(lambda: training() == both, "two islands", 180)
    slurm("scontrol", "requeue", jobs[1])
    eventually(
        lambda: slurm("squeue", "-h", "-j", jobs[1], "-o", "%T") == "PENDING\n", "the requeue"
    )
    eventually(lambda: len(training()) == 1, "the job to leave")
    slurm("scontrol", "update", f"JobId={jobs[1]}", "StartTime=now")
    eventually(lambda: training() == both, "the job to return", 300)
    succeeds(cluster, "stop", "--out", tmp_path / "model.safetensors")
    assert load_file(tmp_path / "model.safetensors")
    eventually(lambda: not slurm("squeue", "-h"), "the jobs to end")
    for job in jobs:
        assert "JobState=COMPLETED" in slurm("scontrol", "show", "job", job)
