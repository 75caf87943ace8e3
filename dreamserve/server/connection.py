"""One robot's socket: the handshake, then one reply for each request."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from starlette.responses import PlainTextResponse
from starlette.websockets import WebSocket, WebSocketDisconnect

from dreamserve.errors import Dropped, Refusal, StepError, one_line
from dreamserve.policy import Adapter
from dreamserve.protocol import openpi
from dreamserve.protocol.codec import pack
from dreamserve.protocol.step_request import unknown_adapter
from dreamserve.server.service import Service
from dreamserve.server.transport import PEER
from dreamserve.sessions.owner import SessionOwner

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 4096
_BAD_REQUEST, _OUR_FAULT, _RESTARTING = 1008, 1011, 1012


async def serve_robot(socket: WebSocket, service: Service, adapter: Adapter, prefers_array: bool) -> None:
    if adapter is not None and adapter not in service.engine.policy.robots:
        await _deny(socket, 404, str(unknown_adapter(adapter, service.engine.policy)))
    elif service.connections >= MAX_CONNECTIONS:
        await _deny(socket, 503, f"the server has {MAX_CONNECTIONS} connections, which is its bound")
    else:
        service.connections += 1
        try:
            await Connection(socket, service, adapter, prefers_array).serve()
        finally:
            service.connections -= 1


async def _deny(socket: WebSocket, status: int, reason: str) -> None:
    log.warning("refused a connection: %s", reason)
    await socket.send_denial_response(PlainTextResponse(reason + "\n", status))


class Connection:
    def __init__(self, socket: WebSocket, service: Service, adapter: Adapter, prefers_array: bool) -> None:
        self._socket, self._service, self._adapter, self._prefers_array = socket, service, adapter, prefers_array
        self._owner = SessionOwner(socket.scope["extensions"][PEER]["protocol"].is_alive)
        self._next_message: asyncio.Task[Mapping[str, Any]] | None = None

    async def serve(self) -> None:
        with suppress(WebSocketDisconnect):
            try:
                await self._socket.accept()
                await self._socket.send_bytes(pack(openpi.handshake(self._service.engine.policy.robots[self._adapter])))
                code, reason = await self._converse()
            finally:
                self._service.engine.disconnect(self._owner)
                if self._next_message:
                    self._next_message.cancel()
            with suppress(RuntimeError):  # the peer has closed first
                if reason:
                    await self._socket.send_text(reason)
                # The reason goes in the close frame too, which is all that one client shows.
                await self._socket.close(code, reason.encode()[:123].decode(errors="ignore"))

    async def _converse(self) -> tuple[int, str]:
        """Until the connection must close. Returns the close code, and the error to send before it."""
        service = self._service
        try:
            while True:
                await self._answer_next()
        except Dropped:
            return _RESTARTING, ""
        except WebSocketDisconnect:
            raise
        except Refusal as refusal:
            service.refusals[refusal.cause] += 1
            log.warning("refused a request from %s: %s", self._socket.client and self._socket.client.host, refusal)
            return _BAD_REQUEST, str(refusal)
        except Exception as error:
            service.failed_steps += 1
            expected = isinstance(error, StepError)
            log.error("a request failed: %s", error, exc_info=not expected)
            return _OUR_FAULT, str(error) if expected else f"the server failed: {one_line(error)}"

    async def _answer_next(self) -> None:
        message = await (self._next_message or self._receive())
        self._next_message = None
        if message["type"] == "websocket.disconnect":
            raise WebSocketDisconnect
        if message.get("bytes") is None:
            raise Refusal("the message is a text frame; expected a binary frame that holds a msgpack map", "encoding")
        self._service.answering += 1
        try:
            reply = await self._answer(message["bytes"])
        finally:
            self._service.answering -= 1
        with suppress(RuntimeError):  # closed during the step: the next message says so
            await (self._socket.send_text(reply) if isinstance(reply, str) else self._socket.send_bytes(reply))

    async def _receive(self) -> Mapping[str, Any]:
        message = await self._socket.receive()
        if message["type"] == "websocket.disconnect":
            self._service.engine.disconnect(self._owner)
        return message

    async def _answer(self, frame: bytes) -> bytes | str:
        service, engine, arrived = self._service, self._service.engine, time.perf_counter()
        # In a thread, so that one robot's large pictures hold up no other socket.
        request, form = await asyncio.to_thread(openpi.read_request, frame, engine.policy, self._adapter)
        if isinstance(request, openpi.Reset):
            await engine.reset(self._owner, request.session_ids)
            return openpi.RESET_DONE

        self._next_message = asyncio.create_task(self._receive())  # read on, or a close during the step goes unseen
        await asyncio.sleep(0)  # a close that has come already is seen now, before this request can claim its session
        request = service.previews.with_wanted_video(request.session_id or self._owner.own_id, request)
        result = await engine.step(self._owner, request)
        await service.previews.note(request, result)
        if not result.retried:
            service.observe(result, time.perf_counter() - arrived)
        return openpi.pack_reply(result, form, self._prefers_array)
