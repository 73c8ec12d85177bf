"""Reads the command line. Each command is a module with `main`, imported only when chosen."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from zeroband_ext import __version__
from zeroband_ext._config.log import printable

INTERRUPTED = 130
ADDRESS_HELP = "host:port of the coordinator or of any island (default: ZEROBAND_COORDINATOR)"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="zeroband", epilog="The token and the other settings come from ZEROBAND_ variables."
    )
    parser.add_argument("--version", action="version", version=f"zeroband {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="run several islands on this machine")

    def bare(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    def command(name: str, summary: str, address: str = ADDRESS_HELP) -> argparse.ArgumentParser:
        added = bare(name, summary)
        added.add_argument("address", nargs="?", metavar="ADDRESS", help=address)
        return added

    command(
        "coordinator",
        "host a coordinator that is no island",
        "host:port to answer at (default: ZEROBAND_COORDINATOR, else 127.0.0.1:29700)",
    )
    status = command("status", "show a run and its islands")
    status.add_argument("--watch", action="store_true", help="refresh every second")
    status.add_argument("--json", action="store_true", help="print JSON, one line each time")
    dashboard = command("dashboard", "serve a live page and Prometheus metrics")
    dashboard.add_argument(
        "--host", default="127.0.0.1", help="to listen on, such as 0.0.0.0 (default: 127.0.0.1)"
    )
    dashboard.add_argument("--port", type=int, default=29780, help="default: 29780; 0 for any")
    doctor = command("doctor", "check the install, and the links to other sites that run it too")
    doctor.add_argument("--gpu", action="store_true", help="check and time rounds on GPUs instead")
    doctor.add_argument("--sites", type=int, help="how many (default: ZEROBAND_MIN_ISLANDS)")
    doctor.add_argument("--wait", default="2m", help="for the other sites (default: 2m)")
    doctor.add_argument("--parameters", default="1B", help="trained, such as 350M (default: 1B)")
    doctor.add_argument("--step-time", default="1s", help="of one optimizer step (default: 1s)")
    export = bare("export", "write the shared model as safetensors, without pausing the run")
    export.add_argument(
        "source",
        nargs="?",
        metavar="SOURCE",
        help=f"a checkpoint's file or folder; or {ADDRESS_HELP}",
    )
    export.add_argument("--out", required=True, metavar="FILE")
    stop = command("stop", "hold a last round, export the model, and end every script")
    stop.add_argument("--out", metavar="FILE", help="default: RUN-model.safetensors")
    evict = bare("evict", "take an island out of the run, and keep its name out")
    evict.add_argument("name", metavar="NAME")
    evict.add_argument("address", nargs="?", metavar="ADDRESS", help=ADDRESS_HELP)
    evict.add_argument("--undo", action="store_true", help="let the name in again")
    change = bare("set", "change training settings, for all islands")
    change.add_argument(
        "settings",
        nargs="+",
        metavar="NAME=VALUE",
        help="SYNC_EVERY, OUTER_LR, OUTER_MOMENTUM, CODEC, FRAGMENTS or OVERLAP; in a tuned run, "
        "the value auto gives one back to the tuner",
    )
    change.add_argument("--at", dest="address", metavar="ADDRESS", help=ADDRESS_HELP)
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    """argparse loses an optional ADDRESS after a flag, as in `evict b --undo ADDRESS`."""
    if words[:1] == ["evict"]:
        words = sorted(words, key=lambda word: word == "--undo")
    return _parser().parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # `run` shares its flags with torchrun, so it reads them itself.
    arguments = words[1:] if words[:1] == ["run"] else _parse(words)
    try:
        return int(importlib.import_module(f"{__package__}.{words[0]}").main(arguments))
    except KeyboardInterrupt:
        return INTERRUPTED
    except (ValueError, OSError, RuntimeError) as error:
        print(f"zeroband {words[0]}: {printable(str(error))}", file=sys.stderr)
        return 1
