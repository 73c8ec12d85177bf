"""A TCP proxy that reads ZeroBand's frames, written from docs/protocol.md. It needs no token."""

import contextlib
import socket
import struct
import threading
import zlib

from tests.support.cluster import free_port

VERSION = 7
PREAMBLE = struct.Struct("<4sHBB")
GREETING = struct.Struct("<IIIHHQQ")
HEADER = struct.Struct("<II56s")
PING, MESSAGE, CONTRIBUTION = 0, 1, 3
CONTROL, ROUND, CALL, RELAY, PARK = 0, 2, 4, 5, 6


def frame(kind, payload=b"", fields=bytes(56)):
    return HEADER.pack(kind, len(payload), fields) + payload


def _read(stream, count):
    if len(data := stream.read(count)) < count:
        raise EOFError
    return data


class Proxy:
    """Passes everything on, with messages inflated. Tests override the `on_` methods."""

    def __init__(self, target):
        host, port = target.split(":")
        self._target = host, int(port)
        self._server = socket.create_server(("127.0.0.1", free_port()))
        self._sockets = [self._server]
        self.address = "{}:{}".format(*self._server.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    def on_preamble(self, fields):
        return fields

    def on_greeting(self, fields):
        return fields

    def on_frame(self, purpose, kind, fields, payload, send):
        send(frame(kind, payload, fields))

    def close(self):
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                dialler = self._server.accept()[0]
                acceptor = socket.create_connection(self._target)
                self._sockets += [dialler, acceptor]
                purpose = []  # The acceptor sends no frame before the greeting has passed.
                for ends in ((dialler, acceptor, True), (acceptor, dialler, False)):
                    threading.Thread(target=self._pump, args=(*ends, purpose), daemon=True).start()

    def _pump(self, source, sink, dialled, purpose):
        lock, inflater = threading.Lock(), zlib.decompressobj(-14)

        def send(data):
            with lock:
                sink.sendall(data)

        with contextlib.suppress(OSError, EOFError), source.makefile("rb") as stream:
            send(PREAMBLE.pack(*self.on_preamble(PREAMBLE.unpack(_read(stream, PREAMBLE.size)))))
            if dialled:
                greeting = GREETING.unpack(_read(stream, GREETING.size))
                purpose.append(greeting[0])
                send(GREETING.pack(*self.on_greeting(greeting)))
            while True:
                kind, length, fields = HEADER.unpack(_read(stream, HEADER.size))
                payload = _read(stream, length)
                if kind == MESSAGE and (inflated := int.from_bytes(fields[:8], "little")):
                    payload, fields = inflater.decompress(payload), bytes(8) + fields[8:]
                    assert len(payload) == inflated
                self.on_frame(purpose[0], kind, fields, payload, send)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def islands_through(proxy, cluster, **settings):
    """Two islands, all of whose traffic passes the proxy, which leads to the cluster's address."""
    port = cluster.address.split(":")[1]
    a = cluster.island("a", advertise=proxy.address, port=port, **settings)
    a.queue[-1].result()
    return [a, cluster.island("b", coordinator=proxy.address, advertise="none", **settings)]
