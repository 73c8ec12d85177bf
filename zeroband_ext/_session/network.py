"""Where a rank listens, and the addresses at which others find it."""

import errno
import ipaddress
import os
import socket
from pathlib import Path

from zeroband_ext._config.settings import DIALS_OUT_ONLY, Settings
from zeroband_ext._config.values import Address

EVERYWHERE = ""
LOOPBACK = "127.0.0.1"


def machine() -> str:
    """Equal for processes that share a loopback."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"


def ips_of(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        return []
    return sorted({str(entry[4][0]) for entry in found}, key=lambda ip: (":" in ip, ip))


def is_loopback(host: str) -> bool:
    """As written. A machine's own name may resolve to loopback there, and to more elsewhere."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def _is_own(ip: str) -> bool:
    try:
        with socket.socket(_family(ip)) as probe:
            probe.bind((ip, 0))
    except OSError:
        return False
    return True


def own_host_towards(host: str) -> str | None:
    """What this machine is called on the way to `host`. No packet is sent."""
    for ip in ips_of(host):
        try:
            with socket.socket(_family(ip), socket.SOCK_DGRAM) as probe:
                probe.connect((ip, 9))
                own = str(probe.getsockname()[0])
        except OSError:
            continue
        return host if is_loopback(own) and not is_loopback(host) else own
    return None


def listen(ip: str, port: int) -> socket.socket:
    if ip == EVERYWHERE and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
        )
    return socket.create_server((ip, port), family=_family(ip), backlog=socket.SOMAXCONN)


def check_seeds(settings: Settings) -> None:
    resolved = {seed: ips_of(seed.host) for seed in settings.coordinator}
    if not any(resolved.values()):
        names = ", ".join(map(str, resolved))
        raise ValueError(f"ZEROBAND_COORDINATOR is {names}, and that name does not resolve")
    for seed, ips in resolved.items():
        if ips and not settings.beyond_loopback and not any(map(is_loopback, ips)):
            raise ValueError(
                f"ZEROBAND_COORDINATOR is {seed}, and without a token only loopback is used: set "
                "ZEROBAND_TOKEN or ZEROBAND_TOKEN_FILE, or ZEROBAND_INSECURE=1 on a trusted network"
            )


def where_to_host(seed: Address, settings: Settings) -> str | None:
    """The IP to listen on in order to answer at `seed`; None if it is another machine's."""
    own = [ip for ip in ips_of(seed.host) if _is_own(ip)]
    if not settings.beyond_loopback or is_loopback(seed.host):
        return next(filter(is_loopback, own), None)
    mapped_here = settings.advertise is not None and settings.advertise.host == seed.host
    return EVERYWHERE if own or mapped_here else None


def _listen_at_seed(settings: Settings) -> socket.socket | None:
    for seed in settings.coordinator:
        if (ip := where_to_host(seed, settings)) is None:
            continue
        try:
            return listen(ip, seed.port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise OSError(f"cannot host the coordinator at {seed}: {error.strerror}") from None
    return None


class Listeners:
    """A rank's listening sockets. Ranks on one machine take consecutive ports."""

    def __init__(self, settings: Settings, position: int, leads: bool, spread: bool) -> None:
        self._settings = settings
        self._position = position
        advertise = settings.advertise
        local = all(is_loopback(seed.host) for seed in settings.coordinator) and not spread
        local = not settings.beyond_loopback or (local and advertise in (None, DIALS_OUT_ONLY))
        self.local = local
        seed = _listen_at_seed(settings) if leads and advertise != DIALS_OUT_ONLY else None
        self.holds_seed = seed is not None
        self.sockets = [seed] if seed else []
        first = settings.port or (advertise.port if advertise else 0)
        wanted = first and first + position
        if seed is None or seed.getsockname()[1] != wanted:
            try:
                self.sockets.append(listen(self.loopback() if local else EVERYWHERE, wanted))
            except (OSError, OverflowError) as error:
                self.close()
                raise OSError(f"cannot listen on port {wanted} (ZEROBAND_PORT): {error}") from None
        self.port: int = self.sockets[-1].getsockname()[1]

    def loopback(self) -> str:
        return "::1" if self._settings.coordinator[0].host == "::1" else LOOPBACK

    def advertised(self) -> str:
        """Empty if other islands are not to dial this rank."""
        advertise = self._settings.advertise
        if advertise == DIALS_OUT_ONLY:
            return ""
        if advertise is not None:
            port = advertise.port + self._position if advertise.port else self.port
            return str(Address(advertise.host, port))
        hosts = (own_host_towards(seed.host) for seed in self._settings.coordinator)
        host = self.loopback() if self.local else next(filter(None, hosts), None)
        if host is None:
            seeds = ", ".join(map(str, self._settings.coordinator))
            raise OSError(f"this machine has no route to the coordinator at {seeds}")
        return str(Address(host, self.port))

    def close(self) -> None:
        for each in self.sockets:
            each.close()
