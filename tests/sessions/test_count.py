"""The bounds on the number of sessions, and on their size."""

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


def test_journals_are_bounded_by_bytes_too(serve, chunks, caplog):
    server = serve(journal_budget="600KB")  # two journals of 240 KB
    robot = server.robot()
    for name in "abc":
        chunks.play(robot, [0], session_id=name)
    status, held = server.status(), server.engine.sessions.table.sessions.values()
    size = sum(array.nbytes for session in held for array in session.journal.arrays.values())
    assert ids(server) == {"b", "c"} and server.blocks_held() == 4 and status["evictions"]["count"] == 0
    assert status["journals"] == {"bytes": size, "budget_bytes": 600_000, "evicted": 1}
    metrics = server.http("/metrics")[1].decode()
    assert f"dreamserve_journal_bytes {size}.0" in metrics and 'evictions_total{cause="bytes"} 1.0' in metrics
    assert chunks.play(robot, [0], session_id="a") == ["lost"] and "raise --journal-budget" in caplog.text


def test_a_session_over_the_whole_budget_is_served_and_comes_back_from_disk(serve, chunks, tmp_path):
    server = serve(journal_budget="1B", state_dir=tmp_path)
    robot = server.robot()
    assert chunks.play(robot, [0, 1], session_id="a") + chunks.play(robot, [0], session_id="b") == [
        "new",
        "kept",
        "new",
    ]
    assert ids(server) == {"b"} and chunks.play(robot, [2], session_id="a") == ["rebuilt"]
