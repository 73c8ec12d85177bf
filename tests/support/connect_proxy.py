"""An HTTP proxy that knows only CONNECT, on a host of the emulated internet."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from benchmarks import wan

PORT = 3128


def listen(namespace, port):
    """The kernel accepts connections there, even if nothing ever answers them."""
    with ThreadPoolExecutor(1, initializer=wan.enter, initargs=[namespace]) as inside:
        return inside.submit(socket.create_server, ("", port)).result()


class ConnectProxy:
    """`targets` maps what may be asked for to where it leads."""

    def __init__(self, namespace, targets, authorization):
        self._targets, self._authorization = targets, authorization
        self.bytes_passed = 0
        with ThreadPoolExecutor(1, initializer=wan.enter, initargs=[namespace]) as inside:
            self._server = inside.submit(self._listen).result()

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _listen(self):
        server = socket.create_server(("", PORT))
        threading.Thread(target=self._accept, args=[server], daemon=True).start()
        return server

    def _accept(self, server):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=[server.accept()[0]], daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError, ValueError), client, client.makefile("rb", 0) as head:
            verb, target, _ = head.readline().decode().split()
            fields = dict(
                line.decode().strip().split(": ") for line in iter(head.readline, b"\r\n")
            )
            if fields.get("Proxy-Authorization") != self._authorization:
                return client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            if verb != "CONNECT" or fields["Host"] != target or target not in self._targets:
                return client.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
            host, port = self._targets[target].split(":")
            with socket.create_connection((host, int(port))) as server:
                # The server speaks first, and its bytes may share a packet with the answer.
                client.sendall(b"HTTP/1.1 200 OK\r\nVia: a test\r\n\r\n" + server.recv(4096))
                back = threading.Thread(target=self._pump, args=[server, client], daemon=True)
                back.start()
                self._pump(client, server)
                back.join()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.bytes_passed += len(data)
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
