"""Assemble the HTTP server: Gradio's application behind this package's request filter.

`Blocks.launch` is not used. It can open a share tunnel, and it serves all of Gradio's routes.
"""

import socket

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from fairseq_ext.serving.middleware import RequestFilter
from fairseq_ext.serving.page import build_page, build_theme, read_static_file
from fairseq_ext.serving.service import TranslationService
from fairseq_ext.serving.sockets import get_hostname, is_loopback
from fairseq_ext.serving.uploads import MAX_UPLOAD_BYTES

_MAX_BODY_BYTES = MAX_UPLOAD_BYTES * 3 // 2  # Base64 adds a third.
_LOOPBACK_HOSTNAMES = "localhost", "127.0.0.1", "[::1]"
_SHUTDOWN_TIMEOUT_SECONDS = 2


def build_server(
    service: TranslationService, title: str, listener: socket.socket
) -> uvicorn.Server:
    """Return a server for the page, which `run([listener])` starts.

    Args:
        service: The model to translate with.
        title: The page's heading.
        listener: The listening socket. On loopback, a request must name a loopback host, so
            that another site cannot reach the server by DNS rebinding.
    """
    app = FastAPI(openapi_url=None)
    # Each feature is disabled explicitly, since a GRADIO_* variable would otherwise enable it.
    gr.mount_gradio_app(
        app,
        build_page(service, title),
        path="",
        root_path="",
        footer_links=[],
        run_history=False,
        show_error=False,
        ssr_mode=False,
        enable_monitoring=False,
        pwa=False,
        mcp_server=False,
        theme=build_theme(),
        css=read_static_file("page.css"),
    )
    # The middleware that is added last runs first.
    app.add_middleware(RequestFilter)
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=_MAX_BODY_BYTES)
    if is_loopback(listener):
        allowed_hosts = [*_LOOPBACK_HOSTNAMES, get_hostname(listener)]
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=allowed_hosts)
    config = uvicorn.Config(
        app, log_level="warning", ws="none", timeout_graceful_shutdown=_SHUTDOWN_TIMEOUT_SECONDS
    )
    return uvicorn.Server(config)
