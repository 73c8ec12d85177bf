"""`zeroband dashboard`: a live page and Prometheus metrics, on loopback."""

import argparse
import importlib.util
import json
import threading
import time
import urllib.parse
from collections import deque
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from zeroband_ext._session.network import LOOPBACK, is_loopback
from zeroband_ext.cli.survey import Json, Surveyor

POLL_SECONDS = 1
KEPT_SAMPLES = 3600
PLOTTED = ("state", "round_seconds", "seconds_waiting", "seconds_running")
FILES = {"/": ("dashboard.html", "text/html"), "/dashboard.js": ("dashboard.js", "text/javascript")}
POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'"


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
            self._survey, self._error = survey, error
            self._samples.append({"time": time.time(), "islands": figures})

    def since(self, moment: float) -> Json:
        with self._lock:
            samples = [sample for sample in self._samples if sample["time"] > moment]
            return {"survey": self._survey, "error": self._error, "samples": samples}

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
    if importlib.util.find_spec("prometheus_client") is None:
        return HTTPStatus.NOT_IMPLEMENTED, "text/plain", b"run: pip install prometheus_client\n"
    from zeroband_ext.cli import metrics

    return HTTPStatus.OK, "text/plain; version=0.0.4", metrics.exposition(history.latest())


def _handler_for(history: History) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            try:
                # A page from elsewhere could point its own name at this machine's loopback.
                host = urllib.parse.urlsplit(f"//{self.headers.get('Host', '')}").hostname
                if not is_loopback(host or ""):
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


def main(arguments: argparse.Namespace) -> int:
    history = History(Surveyor(arguments.address))
    try:
        server = ThreadingHTTPServer((LOOPBACK, arguments.port), _handler_for(history))
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on port {arguments.port} (--port): {error}") from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://{LOOPBACK}:{server.server_port}/ (Prometheus: /metrics)", flush=True)
    while True:
        history.poll()
        time.sleep(POLL_SECONDS)
