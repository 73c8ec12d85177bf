"""The bytes of an all-reduce with equal slices, sent over many connections with nothing summed."""

import socket
import ssl
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

CONNECTIONS_PER_ISLAND = 8  # Enough for 1 Gbit/s at 100 ms; more only fight each other.
PIECE = memoryview(bytes(1 << 18))


def _contexts() -> tuple[ssl.SSLContext, ssl.SSLContext]:
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE  # Only zeros are sent.
    with tempfile.NamedTemporaryFile() as file:
        words = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=bare"]
        made = subprocess.run(["openssl", *words, "-keyout", "-"], check=True, capture_output=True)
        file.write(made.stdout)
        file.flush()
        server.load_cert_chain(file.name)
    return server, client


class BareExchange:
    def __init__(
        self, index: int, hosts: Sequence[str], port: int, tls: bool, barrier: Callable[[], object]
    ) -> None:
        self._islands = len(hosts)
        server, client = _contexts()
        each = max(1, CONNECTIONS_PER_ISLAND // (len(hosts) - 1)) if tls else 1
        peers = [(host, port + i) for i, host in enumerate(hosts) if i != index] * each
        self._threads = ThreadPoolExecutor(2 * len(peers))

        def dial(peer: tuple[str, int]) -> socket.socket:
            connection = socket.create_connection(peer)
            if not tls:
                return connection
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"bbr")
            return client.wrap_socket(connection)

        def accept(_: object) -> socket.socket:
            connection = listener.accept()[0]
            return server.wrap_socket(connection, server_side=True) if tls else connection

        with socket.create_server(
            ("", port + index) if tls else (hosts[index], port + index)
        ) as listener:
            barrier()
            outgoing, incoming = self._threads.map(dial, peers), self._threads.map(accept, peers)
            self._outgoing, self._incoming = list(outgoing), list(incoming)

    def all_reduce(self, size: int) -> None:
        share = size * 2 * (self._islands - 1) // self._islands // len(self._outgoing)

        def send(connection: socket.socket) -> None:
            for start in range(0, share, len(PIECE)):
                connection.sendall(PIECE[: share - start])

        def receive(connection: socket.socket) -> None:
            sink, missing = bytearray(len(PIECE)), share
            while missing:
                if not (count := connection.recv_into(sink, min(missing, len(sink)))):
                    raise ConnectionError("a peer has gone")
                missing -= count

        sent = self._threads.map(send, self._outgoing)
        _ = [*self._threads.map(receive, self._incoming), *sent]
