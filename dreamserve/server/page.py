"""The live page at /ui. Its data routes are the page's own, and not part of the public surface."""

import asyncio
import io
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse, JSONResponse, Response
from PIL import Image

from dreamserve.policy import Picture, Policy
from dreamserve.server.previews import Preview
from dreamserve.server.service import Service
from dreamserve.sessions.table import Session

_FILES = {path.name: path for path in (Path(__file__).parent / "ui").iterdir()}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; media-src blob:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def page_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/ui")
    engine, previews, table = service.engine, service.previews, service.engine.sessions.table

    @router.get("")
    @router.get("/")
    async def page() -> Response:
        return FileResponse(_FILES["index.html"], headers=_PAGE_HEADERS)

    @router.get("/locked.js")
    async def locked() -> Response:
        """Lets the page ask for the key before it makes a request that would fail."""
        flag = "true" if engine.config.api_key else "false"
        return Response(f"export const locked = {flag};\n", media_type="text/javascript", headers=_PAGE_HEADERS)

    @router.get("/{name}")
    async def static(name: str) -> Response:
        if name not in _FILES:
            raise HTTPException(404)
        return FileResponse(_FILES[name], headers=_PAGE_HEADERS)

    @router.get("/data/overview")
    async def overview(selected: str = "") -> Response:
        keys = {session.journal.episode: key for key, session in table.sessions.items()}
        pools = [
            {
                "total": pool.total,
                "held": [{"key": keys.get(episode), "blocks": ids} for episode, ids in pool.held.items()],
            }
            for pool in engine.backend.stats().pools
        ]
        sessions = [service.describe_session(key, session) | {"key": key} for key, session in table.sessions.items()]
        preview = previews.get(selected)
        detail = _detail(engine.policy, selected, table.sessions[selected], preview) if preview else None
        steps = list(service.recent_steps)
        return JSONResponse(
            {"status": service.status(), "pools": pools, "sessions": sessions, "steps": steps, "selected": detail}
        )

    @router.get("/data/sessions/{key}/canvas")
    async def canvas(key: str) -> Response:
        preview = previews.get(key)
        if preview is None or preview.picture is None:
            return Response(status_code=204)
        return Response(await asyncio.to_thread(_png, preview.picture), media_type="image/png")

    @router.get("/data/sessions/{key}/video")
    async def video(key: str) -> Response:
        preview = previews.get(key)
        if preview is None or preview.video is None:
            return Response(status_code=204)
        return Response(preview.video[1], media_type="video/mp4")

    @router.post("/data/sessions/{key}/video", status_code=204)
    async def ask_for_video(key: str) -> None:
        if (preview := previews.get(key)) is None:
            raise HTTPException(404, "the session has ended")
        preview.video_wanted = "return_video" in engine.policy.supports

    return router


def _detail(policy: Policy, key: str, session: Session, preview: Preview) -> dict[str, object]:
    robot = policy.robots[session.adapter]
    pose: list[float | None] = []
    for field in robot.actions:
        pose += preview.state[field.state_key].tolist() if field.state_key else [None] * field.width
    picture = None
    if preview.picture:
        height, width, _ = preview.picture.pixels.shape
        picture = {"width": width, "height": height, "views": [vars(view) for view in preview.picture.views]}
    return {
        "key": key,
        "step": preview.step,
        "version": preview.version,
        "picture": picture,
        "columns": robot.action_columns,
        "pose": pose,
        "actions": preview.actions.tolist(),
        "chunk_seconds": robot.chunk_seconds,
        "predicts_video": "return_video" in policy.supports,
        "video_wanted": preview.video_wanted,
        "video_step": preview.video[0] if preview.video else None,
    }


def _png(picture: Picture) -> bytes:
    output = io.BytesIO()
    Image.fromarray(picture.pixels).save(output, "PNG", compress_level=1)
    return output.getvalue()
