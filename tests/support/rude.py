"""Clients that cost too much or behave badly, for the tests and for `make check-neighbours`."""

import socket
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from functools import cache

import numpy as np
from websockets.client import ClientProtocol
from websockets.uri import parse_uri

from dreamserve.protocol.codec import pack
from tests.support.episodes import LEFT, RIGHT, WRIST
from tests.support.robots import PATIENCE

NESTED_PROMPT = "Ã© " * 800 + "&" + "amp;" * 1000
DIGITS_PROMPT = "&#" + "1" * 5000 + ";"


def png_chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def with_chunks(png, chunks, after_pixels=False):
    at = len(png) - 12 if after_pixels else 33
    return png[:at] + chunks + png[at:]


@cache
def black_png(side, whole=True):
    rows = zlib.compress(bytes((side // 8 + 1) * side if whole else 0))
    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + png_chunk(b"IHDR", header) + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b"")


@cache
def compressed_text(megabytes):
    text = zlib.compress(b"x" * 1_000_000, 9)
    return b"".join(png_chunk(b"zTXt", b"k%d\0\0" % number + text) for number in range(megabytes))


def with_pictures(request, frames):
    return request | dict.fromkeys((LEFT, RIGHT, WRIST), frames)


def padded(request, size):
    return request | {"unused": np.zeros(size, np.uint8)}


class RawRobot:
    """A socket that reads nothing after the upgrade, and so answers no ping."""

    def __init__(self, url):
        uri = parse_uri(url)
        self._protocol, self.socket = ClientProtocol(uri), socket.create_connection((uri.host, uri.port), PATIENCE)
        self._protocol.send_request(self._protocol.connect())
        self.socket.sendall(b"".join(self._protocol.data_to_send()))
        while not self._protocol.events_received():
            self._protocol.receive_data(self.socket.recv(4096))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def frame(self, message):
        self._protocol.send_binary(message if isinstance(message, bytes) else pack(message))
        return b"".join(self._protocol.data_to_send())

    def send(self, message, share=1.0):
        data = self.frame(message)
        self.socket.sendall(data[: int(share * len(data))])


class Relay:
    """A proxy for one connection. While `slow` is set, it passes the client's bytes on in a trickle."""

    def __init__(self, listener, address):
        self.url = f"ws://127.0.0.1:{listener.getsockname()[1]}"
        self.slow, self._listener, self._address = threading.Event(), listener, address

    def run(self):
        with self._listener.accept()[0] as client, socket.create_connection(self._address) as server:
            threading.Thread(target=self._pass_on, args=(server, client), daemon=True).start()
            held = bytearray()
            client.settimeout(0.002)
            ended = False
            while held or not ended:  # it takes all that the client sends at once, as a proxy with a buffer does
                with suppress(TimeoutError):
                    data = b"" if ended else client.recv(1 << 22)
                    held, ended = held + data, not data
                count = 100 if self.slow.is_set() else len(held)
                server.sendall(held[:count])
                del held[:count]
                if ended and self.slow.is_set():
                    threading.Event().wait(0.002)
            server.shutdown(socket.SHUT_RDWR)

    def _pass_on(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)


@contextmanager
def relay_to(url):
    def run():
        with suppress(OSError):
            relay.run()

    uri = parse_uri(url)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay = Relay(listener, (uri.host, uri.port))
        threading.Thread(target=run, daemon=True).start()
        try:
            yield relay
        finally:
            relay.slow.clear()
