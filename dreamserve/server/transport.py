"""uvicorn's WebSocket protocol, with what ASGI has no message for: asking whether a peer is still there."""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

PEER = "dreamserve.peer"  # the scope's extension that holds the protocol
PONG_SECONDS = 3.0
_UNREAD_BYTES = 32 << 20


class Peer(WebSocketsSansIOProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._heard = asyncio.Event()

    def handle_connect(self, event: Any) -> None:
        super().handle_connect(event)
        if hasattr(self, "scope"):
            self.scope["extensions"][PEER] = {"protocol": self}

    def data_received(self, data: bytes) -> None:
        self._heard.set()
        super().data_received(data)
        if self.transport.get_write_buffer_size() > _UNREAD_BYTES:  # it pings and never reads the pongs
            self.transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._heard.set()

    async def is_alive(self) -> bool:
        """Any byte counts as an answer, since a pong can be stuck behind a long upload. A silent peer is cut off."""
        if self.close_sent or self.transport.is_closing():
            return False
        self._heard.clear()
        self.conn.send_ping(b"")
        self.transport.write(b"".join(self.conn.data_to_send()))
        try:
            await asyncio.wait_for(self._heard.wait(), PONG_SECONDS)
        except TimeoutError:
            if not self.read_paused:  # else we are the ones not listening: it sent requests ahead of its replies
                self.transport.abort()
        return not self.transport.is_closing()
