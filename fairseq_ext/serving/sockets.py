"""The server's listening socket. This module imports neither Gradio nor torch."""

import errno
import ipaddress
import socket

from fairseq_ext.errors import UserError

_MAX_PORT = 65535


def open_listening_socket(host: str, port: int) -> socket.socket:
    """Listen on `host` and `port`, or raise `UserError`. Port 0 selects a free port."""
    if not 0 <= port <= _MAX_PORT:
        raise UserError(f"--port must be from 0 to {_MAX_PORT}, not {port}")
    if not host.strip():  # An unset shell variable would otherwise select every interface.
        raise UserError("--host is empty; pass 127.0.0.1, or 0.0.0.0 for every network interface")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"--port {port} is in use; pass another, or 0 to select a free port"
        elif error.errno == errno.EACCES:
            message = f"--port {port} needs administrator rights; pass one above 1023"
        else:
            message = f"--host {host} is not an address of this computer; try 127.0.0.1 or 0.0.0.0"
        raise UserError(message) from None


def is_loopback(listener: socket.socket) -> bool:
    """Return whether only this computer can connect to `listener`."""
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def get_hostname(listener: socket.socket) -> str:
    """Return the host part of a URL that reaches `listener`."""
    address = ipaddress.ip_address(listener.getsockname()[0])
    if address.is_unspecified:
        return socket.gethostname()
    return f"[{address}]" if address.version == 6 else str(address)


def format_url(listener: socket.socket) -> str:
    """Return the URL of the page that is served on `listener`."""
    return f"http://{get_hostname(listener)}:{listener.getsockname()[1]}"
