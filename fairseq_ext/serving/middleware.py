"""Restrict Gradio's HTTP interface to the requests that the page makes.

Gradio has routes that store uploads, serve files and fetch URLs, and it downloads any URL that
a client sends in a file object, whichever component receives it. The page needs none of these.
"""

import re
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_EVENT_STREAM_PATH = "/gradio_api/queue/data"
_ALLOWED_PATHS = {
    "GET": re.compile(
        rf"/|/theme\.css|/favicon\.ico|/gradio_api/app_id|{_EVENT_STREAM_PATH}"
        r"|/(assets|static)(/[\w-][\w.-]*)+"
    ),
    "POST": re.compile(r"/gradio_api/(queue/join|cancel|reset)"),
}
_RESPONSE_HEADERS = {
    # The browser loads from and sends to this server only. Gradio needs inline scripts and eval.
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; "
    "form-action 'self'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class RequestFilter:
    """ASGI middleware with an allow-list of routes and of the types in a request's body."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        request = Request(scope, receive)
        if status := await _find_error_status(request):
            await PlainTextResponse(status.phrase, status)(scope, receive, send)
            return
        if scope["path"] != _EVENT_STREAM_PATH:
            scope = {**scope, "query_string": b""}  # Gradio reads a file for `deep_link`.
        unread_bodies = [await request.body()] if request.method == "POST" else []

        async def replay_body() -> Message:
            if unread_bodies:
                return {"type": "http.request", "body": unread_bodies.pop()}
            return await receive()

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        await self.app(scope, replay_body, send_with_headers)


async def _find_error_status(request: Request) -> HTTPStatus | None:
    """Return the status with which to reject `request`, or None to accept it."""
    pattern = _ALLOWED_PATHS.get(request.method)
    if pattern is None or not pattern.fullmatch(request.scope["path"]):
        return HTTPStatus.NOT_FOUND
    try:
        origin = request.headers.get("origin")
        if origin and urlsplit(origin).netloc != request.headers.get("host"):
            return HTTPStatus.FORBIDDEN
        if request.method == "POST" and not _has_only_scalar_inputs(await request.json()):
            return HTTPStatus.BAD_REQUEST
    except ValueError, RecursionError:
        return HTTPStatus.BAD_REQUEST
    return None


def _has_only_scalar_inputs(body: Any) -> bool:
    """Return whether `body` is an event whose inputs cannot hold a file object."""
    if not isinstance(body, dict):
        return False
    inputs = body.get("data", [])
    event_data = body.get("event_data") or {}
    if not (isinstance(inputs, list) and isinstance(event_data, dict)):
        return False
    return not any(isinstance(value, dict | list) for value in [*inputs, *event_data.values()])
