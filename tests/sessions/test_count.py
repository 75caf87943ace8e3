"""The bound on the number of sessions."""

from dreamserve.sessions import table
from tests.support.servers import Gate, wait_for


def ids(server):
    return {session["id"] for session in server.json("/v1/sessions")["sessions"]}


def test_sessions_go_by_last_use_but_for_each_open_connections_newest(serve, chunks):
    server = serve(max_sessions=3)
    waiting, evaluation, dropped = server.robot(), server.robot(), server.robot()
    chunks.play(waiting, [0], session_id="waits")
    chunks.play(evaluation, [0], session_id="finished")
    chunks.play(dropped, [0], session_id="arm")
    server.hang_up(dropped)
    chunks.play(evaluation, [0], session_id="running")
    assert ids(server) == {"waits", "arm", "running"}
    assert chunks.play(server.robot(), [1], session_id="arm") == ["rebuilt"]
    assert chunks.play(evaluation, [0], session_id="finished") == ["lost"]
    assert ids(server) == {"waits", "arm", "finished"} and server.blocks_held() == 2 + 6 + 2


def test_a_session_with_a_step_queued_is_not_evicted(serve, chunks):
    server = serve(max_sessions=1)
    gate, old, new = Gate(server), server.robot(), server.robot()
    chunks.play(old, [0], session_id="old")
    gate.hold(new, chunks.requests[0])
    old.send(chunks.requests[1] | {"session_id": "old"})
    wait_for(lambda: server.status()["queue"]["waiting"])
    gate.open()
    assert chunks.check(1, old.receive())["session"]["history"] == "kept"
    chunks.check(0, new.receive())
    assert ids(server) == {"old"}
    assert chunks.play(new, [0]) == ["lost"]  # an unnamed session is told too


def test_only_so_many_evictions_are_remembered(serve, chunks, monkeypatch):
    monkeypatch.setattr(table, "REMEMBERED_IDS", 2)
    server = serve(max_sessions=1)
    robot = server.robot()
    histories = [chunks.play(robot, [0], session_id=name)[0] for name in "abcdac"]
    assert histories == ["new"] * 5 + ["lost"]
    assert len(server.engine.sessions.table.claims) <= 4
