"""The routes for those who run the server."""

from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families

ODD_ID = "cell 3/../arm?<b>é\n"


def test_sessions_are_listed_and_ended(serve, chunks):
    server = serve()
    robot = server.robot()
    chunks.play(robot, [0, 1], session_id=ODD_ID)
    for session_id in ("idle", None):
        chunks.play(robot, [0], session_id=session_id)
    unnamed, idle, odd = server.json("/v1/sessions")["sessions"]
    assert (unnamed["named"], idle["id"], odd["id"], odd["step"], odd["history"]) == (False, "idle", ODD_ID, 2, "kept")
    assert (odd["prompt"], odd["connected"], odd["busy"]) == (chunks.requests[0]["prompt"], True, False)

    assert server.json(f"/v1/sessions/{quote(ODD_ID, safe='')}", "DELETE") == {"ended": [ODD_ID]}
    for path, code in (("/unknown", 404), ("/", 404), ("", 422), ("?idle_seconds=-1", 422), ("?idle_seconds=nan", 422)):
        assert server.http(f"/v1/sessions{path}", "DELETE")[0] == code
    assert server.json("/v1/sessions?idle_seconds=3600", "DELETE") == {"ended": []}
    next(iter(server.engine.sessions.table.in_memory.values())).used_at -= 4000
    assert server.json("/v1/sessions?idle_seconds=3600", "DELETE") == {"ended": ["idle"]}

    assert server.blocks_held() == 2 and b"/ui" in server.http("/")[1]
    assert [chunks.play(robot, [0], session_id=name) for name in (ODD_ID, "idle")] == [["lost"], ["lost"]]
    assert chunks.play(robot, [1]) == ["kept"]


def test_the_metrics_parse_and_agree_with_the_status(serve, chunks, tmp_path):
    server = serve(kv_blocks=14, max_sessions=2, state_dir=tmp_path)
    robot = server.robot()
    for name, calls in (("secret-a", [0, 1, 2]), ("secret-b", [0, 1]), ("secret-a", [3]), ("secret-c", [0])):
        chunks.play(robot, calls, session_id=name)
    server.robot().refused(chunks.requests[0] | {"prompt": None})

    code, body = server.http("/metrics")
    status, text = server.status(), body.decode()
    samples = {
        (sample.name.removeprefix("dreamserve_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert code == 200 and "secret" not in text and chunks.requests[0]["prompt"] not in text
    assert status["steps"] == {"new": 3, "kept": 3, "rebuilt": 1, "lost": 0, "retried": 0, "failed": 0}
    assert (status["evictions"], status["refusals"]) == ({"capacity": 2, "count": 1}, {"missing": 1})
    for group in ("steps", "evictions", "refusals"):
        assert {name: samples[f"{group}_total", name] for name in status[group]} == status[group]
    assert samples["pool_blocks", "free"] == status["pool"]["blocks_free"] == 12
    assert (samples["pool_blocks", "held"], samples["sessions",], samples["healthy",]) == (2, 2, 1)
    assert samples["state_bytes",] == status["state_dir"]["bytes"] > 0
    assert samples["queue_wait_seconds_count",] == samples["stage_seconds_count", "denoise"] == 7
    assert samples["stage_seconds_count", "rebuild"] == 1 and samples["priority_wait_seconds_count", "normal"] == 7
    stages = sum(value for key, value in samples.items() if key[0] == "stage_seconds_sum")
    assert 0 < stages <= samples["step_seconds_sum",] <= samples["request_seconds_sum",]
