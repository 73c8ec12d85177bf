"""Chooses Gloo's network interface for an island of several machines.

Gloo listens at the address of the machine's name, which is often loopback or a container's
bridge. A job that has run on NCCL alone has never had to care.
"""

import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

import torch.distributed as dist

from zeroband_ext._config.log import log
from zeroband_ext._config.settings import Settings
from zeroband_ext._session import network
from zeroband_ext._session.ranks import Ranks

VARIABLE = "GLOO_SOCKET_IFNAME"
SIOCGIFADDR = 0x8915


def name_is_usable() -> bool:
    """Whether other machines could reach the address at which Gloo listens by default."""
    ips = network.ips_of(socket.gethostname())
    return bool(ips) and not any(map(network.is_loopback, ips))


def interface_of(ip: str) -> str | None:
    if ":" in ip:
        wanted = ipaddress.ip_address(ip.partition("%")[0]).packed.hex()
        rows = map(str.split, Path("/proc/net/if_inet6").read_text().splitlines())
        return next((row[-1] for row in rows if row[0] == wanted), None)
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(probe, SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:  # It has no IPv4 address.
                continue
            if socket.inet_ntoa(answer[20:24]) == ip:
                return name
    return None


def _own_ip_towards(host: str) -> str | None:
    own = network.own_host_towards(host)
    ips = network.ips_of(own) if own else []
    return next((ip for ip in ips if not network.is_loopback(ip)), None)


def choose(settings: Settings, store: dist.Store, rank: int, size: int, always: bool) -> None:
    """Every rank calls it. Unless `always`, Gloo's own choice stands where it can work."""
    if size == 1:
        return
    master = os.environ.get("MASTER_ADDR")
    own = _own_ip_towards(master) if master else None
    ranks = Ranks(dist.PrefixStore("gloo", store), rank, size, settings.round_timeout)
    machine = network.machine()

    def decide(words: list[tuple[str, str | None, bool]]) -> tuple[bool, dict[str, str | None]]:
        return all(usable for *_, usable in words), {where: ip for where, ip, _ in words}

    usable, ips = ranks.agree(
        "init_process_group", lambda: (machine, own, name_is_usable()), decide
    )
    if len(ips) == 1 or os.environ.get(VARIABLE) or (usable and not always):
        return
    # On the master's own machine, MASTER_ADDR may be a name for loopback.
    others = (_own_ip_towards(ip) for where, ip in ips.items() if ip and where != machine)
    own = own or next(filter(None, others), None)
    if own and (interface := interface_of(own)):
        os.environ[VARIABLE] = interface
        log.info("Gloo uses %s, which leads to the island's other nodes (%s)", interface, VARIABLE)
    elif not usable:
        log.warning("the island's nodes may not reach each other over Gloo; set %s", VARIABLE)
