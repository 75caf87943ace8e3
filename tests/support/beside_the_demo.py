"""Runs a command, with the URL of a server for the demo as its last argument."""

import subprocess
import sys

from tests.support.servers import serving

if __name__ == "__main__":
    with serving("demo") as server:
        status = subprocess.run([*sys.argv[1:], server.url]).returncode
    sys.exit(status)
