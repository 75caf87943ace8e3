"""The listening socket, and the checks that come with it."""

import ipaddress
import resource
import socket
import ssl
from contextlib import suppress
from typing import Any

from dreamserve.config import Config
from dreamserve.errors import StartupError, needing_to, one_line


def reserve_port(config: Config, loopback_only: bool = False) -> socket.socket:
    """A socket that is bound and refuses connections, which clients retry. Accepted early, they would time out."""
    if config.tls_cert:
        try:
            # With a password given, an encrypted key is an error and not a prompt.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.tls_cert, config.tls_key, password="")
        except OSError as error:
            raise StartupError(
                f"cannot use {config.tls_cert} and {config.tls_key} for TLS: {one_line(error)}"
            ) from error
    try:
        family, address = _resolve(config)
        if loopback_only and not is_loopback(config):
            raise StartupError(
                f"no model is named, and the demo does not serve on {config.host} by default; "
                "name a checkpoint, or ask for it with 'dreamserve serve demo'"
            )
        listener = _bind(socket.socket(family, socket.SOCK_STREAM), address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {config.host}:{config.port}: {reason}; see --host and --port") from error

    with suppress(ValueError, OSError):  # the usual soft limit of 1,024 files is below the bound on connections
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return listener


def is_loopback(config: Config) -> bool:
    return ipaddress.ip_address(_resolve(config)[1][0]).is_loopback


def _resolve(config: Config) -> tuple[socket.AddressFamily, Any]:
    addresses = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
    return family, address


def _bind(listener: socket.socket, address: Any) -> socket.socket:
    try:
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        try:
            listener.bind(address)  # first without SO_REUSEADDR, under which a second server could bind it too
        except OSError:  # perhaps only by the last server's closed connections
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def address_of(listener: socket.socket) -> str:
    """As in a URL."""
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def start_listening(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # its connections must not block the next server
    with needing_to(f"listen on port {listener.getsockname()[1]}"):
        listener.listen(2048)


def uvicorn_settings(config: Config) -> dict[str, Any]:
    """Those that the model's server and the viewer share."""
    return {
        "ssl_certfile": config.tls_cert,
        "ssl_keyfile": config.tls_key,
        "lifespan": "off",
        "log_config": None,
        "log_level": "warning",
        "access_log": False,
        "timeout_graceful_shutdown": 3,
    }
