from contextlib import ExitStack

import pytest
from stand_ins import Server

from dreamserve_client import RemotePolicy


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    def serve(**options):
        server = Server(**options)
        stack.callback(server.stop)
        return server

    return serve


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def policy(server, stack):
    return stack.enter_context(RemotePolicy(server.url))
