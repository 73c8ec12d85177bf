"""`zeroband doctor`: checks the install, and the links to other sites that run it too."""

import argparse
import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator

from zeroband_ext._config import settings as _settings
from zeroband_ext._config.log import configure, printable
from zeroband_ext._config.settings import Settings
from zeroband_ext._config.values import seconds
from zeroband_ext._options import Options
from zeroband_ext._session.ranks import Ranks
from zeroband_ext._session.session import RunError, Session
from zeroband_ext.cli import advice, install_check, link_check
from zeroband_ext.cli.findings import FAIL, NOTE, Finding

RUN_NAME = "zeroband doctor"


def _check_sites(settings: Settings, parameters: float, step_seconds: float) -> Iterator[Finding]:
    configure(settings.log, 0)
    try:
        with contextlib.closing(Session(settings, Ranks(None, 0, 1, 0))) as session:
            yield from link_check.check(session, parameters, step_seconds)
    except (RunError, ValueError, OSError) as error:
        problem = str(error).removeprefix("zeroband: ").replace("ZEROBAND_ROUND_TIMEOUT", "--wait")
        cause = error.cause if isinstance(error, RunError) else "other"
        if cause == "other_run":
            yield NOTE, "the address and token are right, but a run is there: see `zeroband status`"
        elif cause in ("timed_out", "too_few_islands"):
            ports = ", ".join(map(str, settings.coordinator))
            yield FAIL, f"{problem}. Run the doctor at every site at once, and open {ports} for TCP"
        else:
            yield FAIL, problem


def _seconds(flag: str, text: str) -> float:
    try:
        return seconds(text.strip())
    except ValueError as error:
        raise ValueError(f"{flag} is {text!r}; it accepts {error}") from None


def _report(findings: Iterable[Finding]) -> int:
    failed = False
    for verdict, text in findings:
        print(verdict.ljust(5) + "\n".join(map(printable, text.splitlines())), flush=True)
        failed = failed or verdict == FAIL
    return int(failed)


def main(arguments: argparse.Namespace) -> int:
    if arguments.gpu:
        if arguments.address or arguments.sites:
            raise ValueError("--gpu checks this machine alone; check links without it")
        from zeroband_ext.cli import gpu_check

        with contextlib.closing(gpu_check.check()) as findings:
            return _report(findings)
    given = _settings.resolve(Options(coordinator=arguments.address, min_islands=arguments.sites))
    # Only what concerns the network: sites may not have agreed on the rest yet.
    network = (
        "coordinator",
        "token",
        "insecure",
        "island",
        "min_islands",
        "port",
        "advertise",
        "log",
    )
    settings = dataclasses.replace(
        Settings(run=RUN_NAME, round_timeout=_seconds("--wait", arguments.wait)),
        **{name: getattr(given, name) for name in network},
    )
    model = advice.count_of(arguments.parameters), _seconds("--step-time", arguments.step_time)
    hint = [(NOTE, "to check links, set ZEROBAND_COORDINATOR and run this at each site at once")]
    links = _check_sites(settings, *model) if given.coordinator else hint
    return _report(itertools.chain(install_check.check(), links))
