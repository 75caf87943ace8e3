"""Look through recordings in a browser. It needs no model."""

import argparse
import os
from pathlib import Path

from dreamserve.cli.arguments import add_settings, on_stop, read_config

PORT = "8001"  # beside a server's


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recordings", type=Path, metavar="RECORDINGS", help="the folder given to --record, or a file")
    parser.add_argument("--port", default=PORT, help=f"the port, or 0 for any free one (default: {PORT})")
    add_settings(parser, ["host", "allowed_host", "api_key", "api_key_file", "tls_cert", "tls_key"])


def run(arguments: argparse.Namespace) -> int:
    from dreamserve.server.viewer import open_viewer

    on_stop(lambda *_: os._exit(0))  # uvicorn takes two of them over, and passes them on once it has stopped
    with open_viewer(arguments.recordings, read_config(arguments)) as viewer:
        viewer.serve_until_stopped()
    return 0
