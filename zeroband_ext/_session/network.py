"""Where a rank listens, and the addresses at which others find it."""

import errno
import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path

from zeroband_ext import _core
from zeroband_ext._config.log import log
from zeroband_ext._config.settings import DIALS_OUT_ONLY, Settings
from zeroband_ext._config.values import Address
from zeroband_ext._session import http_proxy

EVERYWHERE = ""
LOOPBACK = "127.0.0.1"
LOOKUP_PERIOD_SECONDS = 0.5
# A name may be published a little after its job starts, as in Kubernetes. Or it may be a typo.
HEARTBEATS_FOR_A_NEW_NAME = 3

_last_ips: dict[str, list[str]] = {}


def machine() -> str:
    """Equal for processes that share a loopback."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"


def _look_up(host: str) -> list[str]:
    """A name keeps its addresses through a failure of DNS. Raises gaierror if it has had none."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror:
        if host not in _last_ips:
            raise
    else:
        ips = {str(entry[4][0]) for entry in found}
        _last_ips[host] = sorted(ips, key=lambda ip: (":" in ip, ip))
    return _last_ips[host]


def ips_of(host: str) -> list[str]:
    try:
        return _look_up(host)
    except socket.gaierror:
        return []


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


def _proxy_serves_a_seed(settings: Settings) -> bool:
    return http_proxy.serves_a_seed(http_proxy.of(settings), settings)


def _resolve_seeds(settings: Settings, may_use_proxy: bool) -> dict[Address, list[str]]:
    """Waits until one resolves. None need to if the proxy can look them up instead."""
    proxied = may_use_proxy and _proxy_serves_a_seed(settings)
    names = ", ".join(map(str, settings.coordinator))
    began, told, earlier_sigterm = time.monotonic(), False, _core.latest_sigterm()
    unknown_since: float | None = None
    while True:
        resolved, errors = {}, []
        for seed in settings.coordinator:
            try:
                resolved[seed] = _look_up(seed.host)
            except socket.gaierror as error:
                errors.append(error)
        if resolved:
            return resolved
        cause = max(errors, key=lambda error: error.errno == socket.EAI_AGAIN)
        now, deadline = time.monotonic(), began + settings.round_timeout
        if proxied:
            # The name may be this machine's own, and then only this machine can host the run.
            may_host = cause.errno == socket.EAI_AGAIN and settings.advertise != DIALS_OUT_ONLY
            deadline = began + (settings.heartbeat_timeout if may_host else 0)
        elif cause.errno != socket.EAI_AGAIN:
            unknown_since = unknown_since or now
            patience = HEARTBEATS_FOR_A_NEW_NAME * settings.heartbeat_timeout
            deadline = min(deadline, unknown_since + patience)
        problem = f"ZEROBAND_COORDINATOR is {names}, and that name does not resolve"
        if now >= deadline and proxied:
            log.info("%s here (%s): leaving it to HTTPS_PROXY", problem, cause.strerror)
            return {}
        if now >= deadline:
            raise ValueError(f"{problem} ({cause.strerror})")
        if not told:
            _core.watch_sigterm()  # The script's own handler may only set a flag.
            log.warning("%s (%s): trying for up to %.0f s", problem, cause.strerror, deadline - now)
            told = True
        time.sleep(min(LOOKUP_PERIOD_SECONDS, deadline - now))
        if _core.latest_sigterm() != earlier_sigterm:
            raise ValueError(f"{problem} ({cause.strerror}), and SIGTERM has ended the wait")


def check_seeds(settings: Settings, may_use_proxy: bool = True) -> None:
    for seed, ips in _resolve_seeds(settings, may_use_proxy).items():
        if not settings.beyond_loopback and not any(map(is_loopback, ips)):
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
        if host is None and _proxy_serves_a_seed(self._settings):
            return ""
        if host is None:
            seeds = ", ".join(map(str, self._settings.coordinator))
            raise OSError(f"this machine has no route to the coordinator at {seeds}")
        return str(Address(host, self.port))

    def close(self) -> None:
        for each in self.sockets:
            each.close()


def access(settings: Settings, listeners: Sequence[int] = ()) -> _core.Access:
    """The core takes over the listeners' descriptors."""
    proxy = http_proxy.of(settings)
    return _core.Access(list(listeners), settings.token, settings.insecure, proxy)
