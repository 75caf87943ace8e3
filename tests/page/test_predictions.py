""" "Predict video" on the page."""

import pytest
from playwright.sync_api import expect

from dreamserve.sessions.ids import key_of
from tests.support.browser import kept, take_step
from tests.support.servers import Gate, wait_for


def test_video_is_predicted_on_request_and_changes_no_action(serve, tab, chunks):
    server = serve(kv_blocks=28)
    watched, control = server.robot(), server.robot()
    chunks.play(watched, [0], session_id="a")
    chunks.play(control, [0], session_id="b")
    tab.open(server)
    expect(tab("#predict-note")).to_contain_text("makes that one step slower")
    expect(tab("#predicted")).to_be_hidden()

    tab("#predict").click()
    wait_for(lambda: kept(server, "a").prediction)
    expect(tab("#predict-note")).to_contain_text("Waiting for the robot's next step")
    gate = Gate(server)
    gate.hold(watched, chunks.requests[1] | {"session_id": "a"})
    expect(tab("#predict-note")).to_have_text("Predicting the video.")
    expect(tab("#predict")).to_be_disabled()
    tab("#predict").press("Enter")
    assert server.http(f"/ui/data/sessions/{key_of('a')}/video", "POST")[0] == 204  # as from a second page
    held = []
    tab.page.route("**/video?step=*", lambda route: held.append(route))
    gate.open()
    reply = watched.receive()
    plain = control.ask(chunks.requests[1] | {"session_id": "b"})
    assert reply["actions"].tobytes() == plain["actions"].tobytes()
    assert "video" not in reply
    assert not any(step.entry.video for step in kept(server, "b").steps)

    while not held:
        tab.after_two_polls()
    expect(tab("#predict")).to_be_disabled()  # the server has it, and the page not yet
    held[0].continue_()
    expect(tab("#video-step")).to_contain_text("at step 2")
    expect(tab("#video:visible")).to_have_js_property("videoWidth", 96)
    expect(tab("#video")).to_have_js_property("videoHeight", 64)
    expect(tab("#predict")).to_be_enabled()
    chunks.play(watched, [2], session_id="a")
    assert [bool(step.entry.video) for step in kept(server, "a").steps] == [False, True, False]
    assert not kept(server, "a").prediction

    tab("#sessions li").last.click()
    expect(tab("#video")).to_be_hidden()


@pytest.mark.slow
def test_a_video_for_a_robot_that_has_stopped_or_a_server_that_is_down_can_be_cancelled(quick, tab):
    take_step(robot := quick.robot(), "stopped", 50)
    track, note = kept(quick, "stopped"), tab("#predict-note")
    quick.engine.sessions.table.in_memory[track.key].used_at -= 90
    tab.open(quick, "stopped")
    tab("#predict").click()
    expect(note).to_contain_text("has taken no step for 1 min")
    tab("#cancel").click()
    expect(tab("#predict")).to_be_enabled()
    wait_for(lambda: not track.prediction)

    tab("#predict").click()
    wait_for(lambda: track.prediction)
    tab.cut_off()
    expect(note).to_contain_text("The server cannot be reached")
    tab("#cancel").click()
    expect(tab("#predict")).to_be_enabled()
    tab.reconnect()
    while track.prediction:  # the server is told now
        tab.after_two_polls()

    tab.cut_off()
    tab("#predict").click()
    expect(note).to_contain_text("The request failed")
    expect(tab("#predict")).to_be_enabled()
    tab.reconnect()
    quick.hang_up(robot)
    expect(tab("#predict")).to_be_disabled()


@pytest.mark.real_model
def test_a_video_and_its_error_end_with_their_episode_and_none_waits_for_a_robot_that_has_gone(serve, chunks):
    server = serve(kv_blocks=28)
    robot, path = server.robot(), f"/ui/data/sessions/{key_of('a')}/video"

    def shown():
        return server.json(f"/ui/data/overview?selected={key_of('a')}")["selected"]

    chunks.play(robot, [0], session_id="a")
    server.http(path, "POST")
    chunks.play(robot, [1, 2], session_id="a")
    assert wait_for(lambda: shown()["step"]["video"])["step"] == 2
    server.http(path, "POST")
    robot.reset(session_id="a")
    assert shown()["prediction"]["error"] == "the episode ended before its next step"
    chunks.play(robot, [0], session_id="a")
    assert shown()["step"]["video"] is None and shown()["prediction"] == {
        "state": None,
        "error": None,
        "possible": True,
    }

    server.http(path, "POST")
    server.hang_up(robot)
    gone = {"state": None, "error": "its robot disconnected before its next step", "possible": False}
    assert shown()["prediction"] == gone and server.http(path, "POST")[0] == 404
