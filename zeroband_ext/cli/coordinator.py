"""`zeroband coordinator`"""

import argparse
import resource
import secrets
import signal
import socket

from zeroband_ext import _core
from zeroband_ext._config import settings as _settings
from zeroband_ext._config.settings import Settings
from zeroband_ext._config.values import Address
from zeroband_ext._options import Options
from zeroband_ext._session import network

DEFAULT_ADDRESS = "127.0.0.1:29700"
WILDCARDS = ("0.0.0.0", "::")


def host(listener: socket.socket, address: Address, settings: Settings) -> _core.Coordinator:
    """It serves until it is let go. Without ZEROBAND_RUN, it serves whichever run comes first."""
    return _core.Coordinator(
        settings.run if _settings.from_environment("run") else "",
        "" if address.host in WILDCARDS else str(address),
        secrets.randbits(63) + 1,
        settings.heartbeat_timeout,
        network.access(settings, [listener.detach()]),
    )


def main(arguments: argparse.Namespace) -> int:
    given = arguments.address or _settings.from_environment("coordinator") or DEFAULT_ADDRESS
    settings = _settings.resolve(Options(coordinator=given))
    network.check_seeds(settings, may_use_proxy=False)
    places = [(seed, network.where_to_host(seed, settings)) for seed in settings.coordinator]
    address, ip = next((place for place in places if place[1] is not None), places[0])
    if ip is None:
        raise OSError(
            f"{address.host} is not an address of this machine; behind NAT, set "
            f"ZEROBAND_ADVERTISE={address.host}"
        )
    try:
        listener = network.listen(ip, address.port)
    except OSError as error:
        raise OSError(f"cannot listen at {address}: {error.strerror}") from None
    # Each relayed connection takes two descriptors, and the usual soft limit is 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    stops = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    coordinator = host(listener, address, settings)
    print(
        f"coordinator listening at {address}, {'with' if settings.token else 'without'} TLS",
        flush=True,
    )
    signal.sigwait(stops)
    del coordinator
    return 0
