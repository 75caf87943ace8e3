"""The listening socket, and the checks that come with it. All of it happens before any weights are read."""

import ipaddress
import logging
import resource
import socket
import ssl
from contextlib import suppress

from dreamserve.config import Config
from dreamserve.errors import StartupError, one_line

log = logging.getLogger(__name__)


def listen(config: Config) -> socket.socket:
    if config.tls_cert:
        try:
            # With a password given, an encrypted key is an error and not a prompt.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.tls_cert, config.tls_key, password="")
        except OSError as error:
            raise StartupError(
                f"cannot use {config.tls_cert} and {config.tls_key} for TLS: {one_line(error)}"
            ) from error
    try:
        addresses = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
        family, _, protocol, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
        on_loopback = ipaddress.ip_address(address[0]).is_loopback
        if not on_loopback and config.model is None:
            raise StartupError(
                f"no model is named, and the untrained demo does not serve on {config.host} by default; "
                "name a checkpoint, or ask for it with 'dreamserve serve demo'"
            )
        # asyncio turns Nagle's algorithm off only for sockets whose protocol says TCP.
        bound = socket.create_server(address, family=family, backlog=2048)
        listener = socket.socket(family, socket.SOCK_STREAM, protocol, fileno=bound.detach())
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise StartupError(f"cannot listen on {config.host}:{config.port}: {reason}; see --host and --port") from error

    if not on_loopback and not config.api_key:
        log.warning(
            "listening on %s without --api-key: anyone who can reach it can use it and see its cameras", config.host
        )
    with suppress(ValueError, OSError):  # the usual soft limit of 1,024 files is below the bound on connections
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return listener
