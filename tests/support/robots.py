"""A robot on a real socket, packing with openpi's own code."""

import io
from contextlib import ExitStack
from socket import SHUT_RDWR

import pytest
from openpi_client import msgpack_numpy as openpi
from PIL import Image
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

PATIENCE = 120  # seconds; it bounds a test that hangs, and measures nothing


def compressed(frame, format="PNG"):
    Image.fromarray(frame).save(output := io.BytesIO(), format)
    return output.getvalue()


class ServerSaid(Exception):
    """A text frame in place of a reply."""


class Robot:
    def __init__(self, url, patience=PATIENCE, **options):
        self._patience, self._stack = patience, ExitStack()
        options = {"compression": None, "max_size": None, "proxy": None, "ping_interval": None} | options
        self.socket = self._stack.enter_context(connect(url, open_timeout=patience, close_timeout=1, **options))
        self.handshake = openpi.unpackb(self.socket.recv(patience))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._stack.close()

    def cut(self):
        """Drop the connection without a close frame."""
        self.socket.socket.shutdown(SHUT_RDWR)

    def send(self, message):
        self.socket.send(message if isinstance(message, bytes | str) else openpi.packb(message))

    def receive(self):
        reply = self.socket.recv(self._patience)
        if isinstance(reply, str):
            raise ServerSaid(reply)
        return openpi.unpackb(reply)

    def ask(self, message):
        self.send(message)
        return self.receive()

    def reset(self, **keys):
        self.send({"endpoint": "reset", **keys})
        assert self.socket.recv(self._patience) == "reset successful"

    def close_code(self):
        """Assert that the server closes next, without another message."""
        with pytest.raises(ConnectionClosed) as closed:
            self.socket.recv(self._patience)
        return closed.value.rcvd and closed.value.rcvd.code

    def error(self, code):
        """Assert one text frame, then a close with this code. Returns the text."""
        with pytest.raises(ServerSaid) as said:
            self.receive()
        assert self.close_code() == code
        assert "Traceback" not in str(said.value)
        return str(said.value)

    def refused(self, message):
        self.send(message)
        return self.error(1008)
