"""`zeroband dashboard`: a live page and Prometheus metrics. Nothing here can change a run."""

import argparse
import json
import socket
import threading
import time
import urllib.parse
from collections import deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from zeroband_ext._config.values import Address
from zeroband_ext._session.network import is_loopback
from zeroband_ext.cli import metrics, routes, summary
from zeroband_ext.cli.survey import Json, Surveyor

POLL_SECONDS = 1
KEPT_SAMPLES = 3600
KEPT_SERIES = 256
KEPT_POINTS = 512
PLOTTED = ("state", "round_seconds", "seconds_waiting", "seconds_running")
FILES = {"/": ("dashboard.html", "text/html"), "/dashboard.js": ("dashboard.js", "text/javascript")}
POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'"


def _continued(earlier: Json, latest: Json) -> Json:
    """A new coordinator has only the numbers since it began."""
    series = {(name, island): p for name, each in earlier.items() for island, p in each.items()}
    for name, islands in latest.items():
        for island, points in islands.items():
            # When the coordinator thins a series out, its first point moves by under this much.
            span = (points[-1][0] - points[0][0]) / len(points)
            before = [p for p in series.pop((name, island), ()) if p[0] < points[0][0] - span]
            series[name, island] = before[:: 1 + len(before) // KEPT_POINTS] + points
    merged: Json = {}
    for (name, island), points in list(series.items())[-KEPT_SERIES:]:
        merged.setdefault(name, {})[island] = points
    return merged


class History:
    def __init__(self, surveyor: Surveyor) -> None:
        self._surveyor = surveyor
        self._lock = threading.Lock()
        self._samples: deque[Json] = deque(maxlen=KEPT_SAMPLES)
        self._survey = surveyor.ask()
        self._error = ""

    def poll(self) -> None:
        try:
            survey, error = self._surveyor.ask(), ""
        except ConnectionError as failure:
            survey, error = self._survey, str(failure)
        islands = [] if error else survey["islands"]
        figures = [{key: island[key] for key in ("name", *PLOTTED)} for island in islands]
        with self._lock:
            survey = {**survey, "history": _continued(self._survey["history"], survey["history"])}
            self._survey, self._error = survey, error
            agreement = None if error else survey["agreement"]
            self._samples.append({"time": time.time(), "islands": figures, "agreement": agreement})

    def since(self, moment: float) -> Json:
        with self._lock:
            samples = [sample for sample in self._samples if sample["time"] > moment]
            survey, error = self._survey, self._error
        used = (route for route in survey["routes"] if route["kind"] != "unused")
        words = {
            "summary": summary.lines(survey),
            "settings": summary.settings_text(survey),
            "waits": summary.waits(survey),
            "routes": [*map(routes.describe_with_speed, used)],
        }
        return {"survey": survey, "error": error, "samples": samples, **words}

    def latest(self) -> Json | None:
        with self._lock:
            return None if self._error else self._survey


def _respond(history: History, path: str) -> tuple[HTTPStatus, str, bytes]:
    url = urllib.parse.urlsplit(path)
    if url.path in FILES:
        name, kind = FILES[url.path]
        return HTTPStatus.OK, kind, Path(__file__).with_name(name).read_bytes()
    if url.path == "/state":
        state = history.since(float(url.query.removeprefix("since=") or 0))
        return HTTPStatus.OK, "application/json", json.dumps(state).encode()
    if url.path != "/metrics":
        return HTTPStatus.NOT_FOUND, "text/plain", b"not found\n"
    return HTTPStatus.OK, "text/plain; version=0.0.4", metrics.exposition(history.latest())


def _handler_for(history: History, is_private: bool) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            try:
                # A page from elsewhere could point its own name at this machine's loopback.
                host = urllib.parse.urlsplit(f"//{self.headers.get('Host', '')}").hostname
                if is_private and not is_loopback(host or ""):
                    raise ValueError("the dashboard answers only as localhost")
                status, kind, body = _respond(history, self.path)
            except ValueError as error:
                status, kind, body = HTTPStatus.BAD_REQUEST, "text/plain", f"{error}\n".encode()
            self.send_response(status)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Content-Security-Policy", POLICY)
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    return Handler


def _listen(host: str, port: int, history: History) -> ThreadingHTTPServer:
    try:
        family, *_, address = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ValueError(f"--host is {host!r}, which is no address or name: {error}") from None

    class Server(ThreadingHTTPServer):
        address_family = family

    ip = str(address[0])
    try:
        return Server((ip, port), _handler_for(history, is_private=is_loopback(ip)))
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on {host} (--host), port {port} (--port): {error}") from None


def main(arguments: argparse.Namespace) -> int:
    history = History(Surveyor(arguments.address))
    server = _listen(arguments.host.strip().strip("[]"), arguments.port, history)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = Address(str(server.server_address[0]), server.server_port)
    print(f"http://{address}/ (Prometheus: /metrics)", flush=True)
    if not is_loopback(address.host):
        print(
            "whoever reaches that port can see the run, with no token; nobody can change it there",
            flush=True,
        )
    while True:
        history.poll()
        time.sleep(POLL_SECONDS)
