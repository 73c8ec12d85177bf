"""The site's HTTP proxy, from HTTPS_PROXY and NO_PROXY as people type them."""

import base64
import contextlib
import functools
import ipaddress
import os
import re
import urllib.parse
import urllib.request

from zeroband_ext import _core
from zeroband_ext._config.log import log
from zeroband_ext._config.settings import Settings
from zeroband_ext._config.values import Address, host_and_port

DEFAULT_PORT = 80
NONE = _core.HttpProxy("", "", [])


def _address_and_authorization(url: str) -> tuple[str, str]:
    """Its errors quote nothing but the scheme, because any other part may be a password."""
    typed = re.match(r"([a-zA-Z][a-zA-Z0-9+.-]*)://", url)
    if typed and typed[1].lower() != "http":
        raise ValueError(f"names a proxy that speaks {typed[1].lower()}")
    # Before urlsplit, which would end a password at a / or # that is not escaped.
    credentials, _, place = url[typed.end() if typed else 0 :].rpartition("@")
    try:
        host, port = host_and_port(urllib.parse.urlsplit(f"//{place}").netloc)
    except ValueError:
        raise ValueError("is malformed") from None
    user, _, password = credentials.partition(":")
    secret = urllib.parse.unquote_to_bytes(os.fsencode(f"{user}:{password}"))
    basic = base64.b64encode(secret).decode()
    return str(Address(host, port or DEFAULT_PORT)), f"Basic {basic}" if credentials else ""


def _exemption(entry: str) -> str:
    entry = re.sub(r"^([a-z]+://)?(\*(?=.))?\.?", "", entry.lower()).rstrip("/.")
    if wildcard := re.fullmatch(r"([0-9]+(?:\.[0-9]+){0,2})(\.\*)+", entry):
        parts = wildcard[1].split(".")
        return f"{'.'.join([*parts, '0', '0', '0'][:4])}/{8 * len(parts)}"
    with contextlib.suppress(ValueError):
        if "]:" in entry:
            return str(host_and_port(entry))
        return str(ipaddress.ip_network(re.sub(r"[][]", "", entry), strict=False))
    return entry


@functools.cache
def _warn_once(problem: str) -> None:
    log.warning(
        "HTTPS_PROXY %s, so it is not used and only direct connections are tried. zeroband "
        "accepts http://[user:password@]host:port; its own TLS protects what passes through",
        problem,
    )


def serves_a_seed(proxy: _core.HttpProxy, settings: Settings) -> bool:
    return any(proxy.serves(str(seed)) for seed in settings.coordinator)


def of(settings: Settings) -> _core.HttpProxy:
    """One that cannot be used is no error: it is often set only for package downloads."""
    given = urllib.request.getproxies_environment()
    if not settings.beyond_loopback or not (url := given.get("https", "").strip()):
        return NONE
    exempt = [_exemption(each) for each in re.findall(r"[^\s,;]+", given.get("no", ""))]
    try:
        return _core.HttpProxy(*_address_and_authorization(url), exempt)
    except ValueError as error:
        if serves_a_seed(_core.HttpProxy("proxy:80", "", exempt), settings):
            _warn_once(str(error))
        return NONE
