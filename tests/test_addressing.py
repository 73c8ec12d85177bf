"""HTTPS_PROXY, NO_PROXY and DNS. No name is really looked up, and no connection is made."""

import os
import socket
import types

import pytest

from zeroband_ext._config.settings import Settings
from zeroband_ext._config.values import addresses
from zeroband_ext._session import http_proxy, network

SEED = "run.example.org:29700"
AGAIN = socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
UNKNOWN = socket.gaierror(socket.EAI_NONAME, "Name or service not known")


def settings(seeds=SEED, token="secret"):
    return Settings(coordinator=addresses(seeds), token=token)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    """Sets variables, in a process that has no others about proxies."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    http_proxy._warn_once.cache_clear()
    return monkeypatch.setenv


@pytest.mark.parametrize(
    ("typed", "address", "authorization"),
    [
        ("http://proxy.corp:3128", "proxy.corp:3128", ""),
        ("Proxy.Corp:3128/", "proxy.corp:3128", ""),
        ("HTTP://proxy", "proxy:80", ""),
        ("http://[fd00::1]:8080/", "[fd00::1]:8080", ""),
        # The example of RFC 7617.
        ("Aladdin:open%20sesame@proxy:1", "proxy:1", "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="),
        ("http://me:a@b/c#d@proxy:1/", "proxy:1", "Basic bWU6YUBiL2MjZA=="),
        ("me:\udce4@proxy:1", "proxy:1", "Basic bWU65A=="),  # Typed in Latin-1.
    ],
)
def test_a_proxy_as_people_type_it(typed, address, authorization):
    assert http_proxy._address_and_authorization(typed) == (address, authorization)


@pytest.mark.parametrize(
    ("no_proxy", "exempt", "served"),
    [
        ("", "localhost:1 127.0.0.1:1 [::1]:1", f"{SEED} 10.1.2.3:1"),
        ("*", f"{SEED} 10.1.2.3:1", ""),
        ("other , Example.ORG", f"{SEED} example.org:1", "badexample.org:1"),
        (".example.org *.corp", f"{SEED} a.b.CORP:1", "example.org.uk:1"),
        ("example.org:29700", SEED, "run.example.org:1"),
        ("10.1.2.3/16,fd00::/8", "10.1.200.1:1 [fd77::2]:1", "10.2.0.1:1 [fe00::1]:1"),
        ("10.1.2.3, [FD00:0::1], 10.1.2.5:7", "10.1.2.3:1 [fd00::1]:1 10.1.2.5:7", "10.1.2.5:8"),
        ("[FD00:0::1]:8080", "[fd00::1]:8080", "[fd00::1]:1 [fd00::1:8080]:1"),
        ("*example.org,corp.", f"{SEED} run.example.org.:1 a.corp:1", "example.org.uk:1"),
        ("192.168.*;http://intranet/", "192.168.7.7:1 intranet:1", "192.169.0.1:1"),
    ],
)
@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_no_proxy_as_people_type_it(environment, case, no_proxy, exempt, served):
    environment(case("https_proxy"), " proxy:3128 ")
    environment(case("no_proxy"), no_proxy)
    proxy = http_proxy.of(settings())
    assert list(filter(proxy.serves, f"{exempt} {served}".split())) == served.split()


@pytest.mark.parametrize(
    ("typed", "problem"),
    [
        ("https://me:hunter2@proxy:443", "speaks https"),
        ("socks5://me:hunter2@proxy:1080", "speaks socks5"),
        ("http://me:hunter2", "is malformed"),
    ],
)
def test_a_proxy_that_cannot_be_used_is_a_warning(environment, caplog, typed, problem):
    environment("HTTPS_PROXY", typed)
    for needless in (settings("localhost:1"), settings(token="")):
        assert not http_proxy.of(needless).serves(SEED) and not caplog.records
    for _ in range(2):
        assert not http_proxy.of(settings()).serves(SEED)
    assert caplog.text.count(problem) == 1 and "hunter2" not in caplog.text


@pytest.fixture
def dns(monkeypatch):
    """Answers as `answer(seconds)` says, on a clock that only sleeping moves."""
    fake = types.SimpleNamespace(now=0.0)

    def getaddrinfo(_host, _port, **_):
        if isinstance(answer := fake.answer(fake.now), Exception):
            raise answer
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (answer, 0))]

    def sleep(seconds):
        fake.now += seconds

    clock = types.SimpleNamespace(monotonic=lambda: 1000 + fake.now, sleep=sleep)
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr(network, "time", clock)
    monkeypatch.setattr(network, "_last_ips", {})
    return fake


@pytest.mark.parametrize(("error", "seconds"), [(AGAIN, 600), (UNKNOWN, 30)])
def test_a_failure_of_dns_is_retried_until_its_deadline(dns, caplog, error, seconds):
    dns.answer = lambda _: error
    with pytest.raises(ValueError, match=rf"{SEED}, .* does not resolve \({error.strerror}\)"):
        network.check_seeds(settings())
    assert dns.now == seconds and caplog.text.count(f"trying for up to {seconds} s") == 1


def test_a_name_that_comes_late_is_used_even_if_dns_fails_again(dns):
    dns.answer = lambda now: AGAIN if now < 100 else UNKNOWN if now < 120 else "127.0.0.1"
    network.check_seeds(settings())
    assert dns.now == 120
    dns.answer = lambda _: AGAIN
    assert network.where_to_host(*addresses(SEED), settings()) == network.EVERYWHERE


@pytest.mark.parametrize(("mends_at", "place"), [(3, network.EVERYWHERE), (600, None)])
def test_with_a_proxy_a_passing_failure_does_not_keep_a_site_from_hosting(
    dns, environment, mends_at, place
):
    """A site without DNS has a temporary failure for ever, so the wait is short."""
    dns.answer = lambda now: AGAIN if now < mends_at else "127.0.0.1"
    environment("HTTPS_PROXY", "proxy:3128")
    network.check_seeds(settings())
    assert dns.now == min(mends_at, 10)
    assert network.where_to_host(*addresses(SEED), settings()) == place


def test_a_name_that_only_the_proxy_knows_is_no_error(dns, environment):
    dns.answer = lambda _: UNKNOWN
    environment("HTTPS_PROXY", "proxy:3128")
    network.check_seeds(settings())
    assert dns.now == 0
    environment("NO_PROXY", ".example.org")
    with pytest.raises(ValueError, match="does not resolve"):
        network.check_seeds(settings())
