"""Hosts on one bridge, each a network namespace."""

import ctypes
import os
import shutil
import subprocess

import pytest

CLONE_NEWNET = 0x40000000


def enter(namespace):
    with open(f"/run/netns/{namespace}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter {namespace}")


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


class Network:
    """Host n has the addresses 10.77.0.n and fd77::n, from 1."""

    def __init__(self):
        self._bridge = f"zb{os.getpid()}"
        self._made = []
        if not (shutil.which("ip") and shutil.which("nft")):
            pytest.skip("needs ip and nft (iproute2, nftables)")
        try:
            self._add(self._bridge)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"network namespaces are not allowed here: {error.stderr.decode()}")
        _ip(f"-n {self._bridge} link add hub up type bridge")

    def _add(self, name):
        _ip(f"netns add {name}")
        self._made.append(name)

    def host(self, number):
        name = f"{self._bridge}-{number}"
        if name not in self._made:
            self._add(name)
            _ip(f"-n {self._bridge} link add p{number} type veth peer name eth0 netns {name}")
            _ip(f"-n {self._bridge} link set p{number} master hub up")
            _ip(f"-n {name} address add 10.77.0.{number}/24 dev eth0")
            _ip(f"-n {name} address add fd77::{number}/64 dev eth0 nodad")
            _ip(f"-n {name} link set eth0 up")
            _ip(f"-n {name} link set lo up")
        return name

    def rule(self, number, chain, rule):
        text = f"table inet test {{ chain c{hash(chain) % 997} {{ type {chain}; {rule}; }}; }}"
        words = ["ip", "netns", "exec", self.host(number), "nft", text]
        subprocess.run(words, check=True, capture_output=True)

    def drop(self, number, match):
        self.rule(number, "filter hook input priority 0", f"{match} drop")

    def dial_out_only(self, number):
        self.drop(number, "iifname eth0 tcp flags & (syn | ack) == syn")

    def split(self, left, right):
        for side, other in ((left, right), (right, left)):
            for number in side:
                for stranger in other:
                    self.drop(number, f"ip saddr 10.77.0.{stranger}")

    def throttle(self, number, rate):
        """Limits what the host receives."""
        shaper = f"tc qdisc add dev p{number} root tbf rate {rate} burst 32kb latency 100ms"
        try:
            _ip(f"netns exec {self._bridge} {shaper}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"this kernel cannot limit a link's rate: {error.stderr.decode()}")

    def heal(self):
        for name in self._made[1:]:
            _ip(f"netns exec {name} nft flush ruleset")

    def close(self):
        for name in self._made:
            _ip(f"netns delete {name}")
