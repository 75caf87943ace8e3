import logging
import re
import socket
import ssl

import pytest
import trustme
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import InvalidStatus

from dreamserve.config import Config
from dreamserve.errors import StartupError
from dreamserve.server import listener
from dreamserve.sessions.ids import key_of
from tests.support.hashing import HASH
from tests.support.robots import Robot
from tests.support.servers import serving

KEY = "s3cret-key"


@pytest.fixture(scope="module")
def locked():
    with serving(HASH, api_key=KEY) as server:
        yield server


def denial(server, path="", **options):
    with pytest.raises(InvalidStatus) as denied:
        server.robot(path, **options)
    return denied.value.response.status_code


@pytest.mark.parametrize("header", [None, KEY, "Api-Key wrong", f"Basic {KEY}", f"Bearer {KEY}x", "Bearer é"])
def test_a_missing_or_wrong_key_is_refused_everywhere(locked, header, caplog):
    headers = {"Authorization": header} if header else {}
    for path in ("", "/v1/realtime/robot/openpi", "/adapters/x", "/health"):
        assert denial(locked, path, additional_headers=headers) == 401
    for path in ("/v1/status", "/metrics", "/v1/sessions", "/ui/data/overview", "/ui/data/sessions/x/canvas"):
        assert locked.http(path, headers=headers)[0] == 401
    assert locked.http("/v1/sessions?idle_seconds=0", "DELETE", headers)[0] == 401
    assert KEY not in caplog.text
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_the_key_opens_the_socket_and_health_needs_none(locked, chunks):
    client = WebsocketClientPolicy(locked.url, api_key=KEY)
    chunks.check(0, client.infer(chunks.requests[0]))
    client._ws.close()
    chunks.play(locked.robot(additional_headers={"Authorization": f"Bearer {KEY}"}), [0])
    assert [locked.http(path, headers={})[0] for path in ("/health", "/healthz", "/ui")] == [200] * 3
    assert KEY not in str(locked.status()) + repr(locked.engine.config)


def test_a_page_from_another_origin_is_refused(hashing):
    for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
        assert denial(hashing, origin=origin) == 403
        assert hashing.http("/v1/sessions?idle_seconds=0", "DELETE", {"Origin": origin})[0] == 403
    with hashing.robot(origin=hashing.http_url) as robot:
        assert robot.handshake["needs_session_id"]


def test_tls(serve, chunks, tmp_path):
    authority, files = trustme.CA(), {"tls_cert": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(files["tls_cert"])
    with pytest.raises(StartupError, match=r"key\.pem for TLS"):
        serve(**files)
    certificate.private_key_pem.write_to_path(files["tls_key"])
    server, context = serve(**files), ssl.create_default_context()
    authority.configure_trust(context)
    assert server.url.startswith("wss://")
    assert chunks.play(server.robot(ssl=context), [0, 1]) == ["new", "kept"]


def test_beyond_loopback_the_demo_must_be_named(beyond_loopback):
    with pytest.raises(StartupError, match="dreamserve serve demo"):
        listener.reserve_port(Config(**beyond_loopback), loopback_only=True)
    listener.reserve_port(Config(model="demo", **beyond_loopback)).close()


def test_beyond_loopback_and_with_no_key_only_robots_and_monitors_need_no_token(serve, chunks, beyond_loopback, caplog):
    caplog.set_level(logging.INFO)
    server, name = serve(**beyond_loopback), "a private name"
    chunks.play(robot := server.robot(), [0], session_id=name)
    server.robot().refused({"session_id": name})
    for path in ("/health", "/healthz", "/v1/status", "/metrics", "/ui"):
        code, body = server.http(path)
        assert code == 200 and name.encode() not in body and chunks.requests[0]["prompt"].encode() not in body

    session, token = f"/ui/data/sessions/{key_of(name)}", re.search(r"/ui\?token=(\w{32,})", caplog.text)[1]
    private = [("GET", "/v1/sessions"), ("GET", "/ui/data/overview"), ("POST", f"{session}/video")]
    private += [("DELETE", "/v1/sessions?idle_seconds=0"), ("DELETE", "/v1/sessions/x"), ("GET", f"{session}/canvas")]
    for method, path in private:
        for headers in ({}, {"Authorization": "Bearer "}, {"Authorization": f"Bearer {token[:-1]}"}):
            assert server.http(path, method, headers)[0] == 401
    assert chunks.play(robot, [1], session_id=name) == ["kept"]
    assert name.encode() in server.http("/v1/sessions", headers={"Authorization": f"Bearer {token}"})[1]
    assert name.encode() in server.http(f"/v1/sessions?token={token}")[1]
    assert serve(**beyond_loopback).server.token != token
    assert serve(**beyond_loopback, api_key=KEY).http("/v1/sessions")[0] == 200


def test_a_restart_takes_the_port_that_its_robots_have_just_left():
    with serving(HASH, steps="0") as server:
        robot = server.robot()
        robot.refused("so that the server closes first")
    with serving(HASH, steps="0", port=server.url.rpartition(":")[2]) as again:
        assert again.url == server.url and again.robot().handshake == robot.handshake


BROWSERS = [
    {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64)"},
    {
        "User-Agent": "curl/8",
        "Accept-Language": "en",
    },  # a page in Firefox may set the first, and cannot drop the second
    {"Origin": "http://rebound.example:8000"},
]


def test_without_a_key_browsers_are_served_only_under_the_servers_own_names(serve, locked):
    server, host = serve(allowed_host=["Lab-GPU.example.org"]), {"Host": "rebound.example:8000"}

    def socket_status(name, **options):
        port = int(server.url.rpartition(":")[2])
        try:  # to this server on loopback, whatever the name
            Robot(f"ws://{name}:8000", sock=socket.create_connection(("127.0.0.1", port)), **options).close()
        except InvalidStatus as denied:
            return denied.response.status_code
        return 101

    for browser in BROWSERS:
        for path, method in (("/v1/sessions", "GET"), ("/v1/sessions?idle_seconds=0", "DELETE"), ("/ui", "GET")):
            code, body = server.http(path, method, browser | host)
            assert code == 403 and b"--allowed-host" in body
        assert server.http("/healthz", headers=browser | host)[0] == 200
        assert locked.http("/v1/sessions", headers=browser | host | {"Authorization": f"Bearer {KEY}"})[0] == 200
    assert socket_status("rebound.example", origin="http://rebound.example:8000") == 403

    for name in ("10.0.0.7", "[::1]", "localhost", socket.gethostname(), "lab-gpu.example.org"):
        headers = {"Host": f"{name}:8000", "Origin": f"http://{name}:8000"} | BROWSERS[0]
        assert server.http("/ui/data/overview", headers=headers)[0] == 200
        assert socket_status(name, origin=headers["Origin"]) == 101
    for script in ({}, {"User-Agent": "node", "Accept-Language": "*", "Sec-Fetch-Mode": "cors"}):
        assert server.http("/v1/sessions", headers=script | host)[0] == 200
    assert socket_status("a-service") == 101
    assert socket_status("a-service", origin="http://a-service:8000", user_agent_header=None) == 101  # websocket-client
