"""Replicas on Ray. Every test here that starts Ray does so in a namespace that has only loopback."""

import ipaddress
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from dreamserve.fleet.actor import ReplicaReport
from dreamserve.recording.format import open_recording
from tests.support.checkpoints import copy_checkpoint, editing_tensors
from tests.support.episodes import CHECKPOINTS, DROID, ROOT, episode
from tests.support.namespace import in_namespace
from tests.support.robots import PATIENCE
from tests.support.servers import run_command, serve_process, wait_for

pytestmark = pytest.mark.real_model
FLEET = ("--replicas", 2, "--device", "cpu")
NAMES = ("chunks", "single-frames", "prompts")


def replicas(server):
    return server.status()["replicas"]


def wait_until_both_are_ready(server):
    wait_for(lambda: [replica["state"] for replica in replicas(server)] == ["ready"] * 2, 300)


def freeze_mid_step(server, among=None):
    """Stop a replica's process while it runs a step, and return its pid."""

    def frozen():
        for index, replica in enumerate(replicas(server)):
            if replica["busy"] and (among is None or replica["pid"] in among):
                os.kill(replica["pid"], signal.SIGSTOP)
                if all(replicas(server)[index]["busy"] for _ in range(20)):
                    return replica["pid"]
                os.kill(replica["pid"], signal.SIGCONT)  # its answer was already on the way

    return wait_for(frozen)


def three_robots(server, disturb=lambda: None):
    """Each must get its recorded actions, and no error."""
    with ThreadPoolExecutor(3) as threads:
        runs = [threads.submit(episode(name).play, server.robot("/?history=on")) for name in NAMES]
        disturb()
        histories = [history for run in runs for history in run.result()]
    server.robots.close()
    assert "lost" not in histories


@pytest.mark.slow
@in_namespace
def test_no_robot_notices_a_replica_that_dies(tmp_path):
    stored = ("--state-dir", tmp_path / "state", "--record", tmp_path / "record")
    with serve_process(DROID, *FLEET, *stored, "--adapter", f"a={CHECKPOINTS / 'droid-lora'}") as server:
        listening = [socket.laddr.ip for socket in psutil.net_connections() if socket.status == "LISTEN"]
        assert len(listening) > 3 and all(
            ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening
        )
        assert [replica["runtime"] for replica in replicas(server)] == [server.status()["runtime"]] * 2
        before = {replica["pid"] for replica in replicas(server)}

        def kill_one():
            wait_for(lambda: server.status()["steps"]["kept"] >= 2)
            os.kill(freeze_mid_step(server), signal.SIGKILL)
            wait_for(lambda: "restarting" in [replica["state"] for replica in replicas(server)])
            assert server.http("/health")[0] == 200

        three_robots(server, kill_one)
        wait_until_both_are_ready(server)
        assert len(before & {replica["pid"] for replica in replicas(server)}) == 1
        three_robots(server)

        # One socket, two sessions, one of them on an adapter: each message is routed on its own.
        robot = server.robot()
        for call in range(2):
            episode("lora").play(robot, [call], session_id="tuned", adapter="a")
            episode("chunks").play(robot, [call], session_id="plain")
        wait_for(lambda: [r["pool"]["blocks_total"] - r["pool"]["blocks_free"] for r in replicas(server)] == [6, 6])
        server.hang_up(robot)
        episode("chunks").play(urgent := server.robot("/?priority=high"), [0, 1])
        server.hang_up(urgent)
        wait_for(lambda: server.blocks_held() == 0)
        metrics = server.http("/metrics")[1].decode()
        assert (
            'dreamserve_replica_ready{replica="1"} 1.0' in metrics
            and len(server.json("/ui/data/overview")["pools"]) == 2
        )
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
    assert len(open_recording(tmp_path / "record")) == 9
    wait_for(lambda: not [p for p in psutil.process_iter(["name"]) if p.info["name"] in ("raylet", "gcs_server")])
    with serve_process(DROID, "--device", "cpu", *stored[:2]) as alone:
        assert episode("chunks").play(alone.robot(), [2], session_id="plain") == ["rebuilt"]


@pytest.mark.slow
@in_namespace
@pytest.mark.long
def test_a_hang_a_request_that_kills_two_and_a_replica_with_other_weights(tmp_path, chunks):
    folder = copy_checkpoint("droid", tmp_path / "droid")
    with serve_process(folder, *FLEET, "--step-timeout", 5) as server:
        three_robots(server, lambda: freeze_mid_step(server))
        assert "it hung" in server.log()
        wait_until_both_are_ready(server)

        robot = server.robot()
        chunks.play(robot, [0], session_id="arm")
        robot.send(chunks.requests[1] | {"session_id": "arm", "sampling_params": {"steps": 16}, "return_video": True})
        for down in (1, 2):
            os.kill(freeze_mid_step(server), signal.SIGKILL)
            wait_for(lambda down=down: [r["state"] for r in replicas(server)].count("restarting") == down)
        assert "two replicas went down" in robot.error(1011)
        wait_for(lambda: server.http("/health")[0] == 503)
        assert chunks.play(server.robot(), [1], session_id="arm") == ["rebuilt"]  # it waits for their return
        wait_until_both_are_ready(server)

        with editing_tensors(folder) as tensors:
            tensors["action_head.model.head.head.bias"] += 1
        os.kill(replicas(server)[0]["pid"], signal.SIGKILL)
        wait_for(lambda: replicas(server)[0]["state"] == "refused")
        assert "weights" in replicas(server)[0]["reason"] and server.http("/health")[0] == 200
        three_robots(server)
        os.kill(replicas(server)[1]["pid"], signal.SIGKILL)
        assert server.process.wait(300) == 1


@pytest.mark.slow
@in_namespace
@pytest.mark.long
def test_no_robot_notices_a_lost_node():
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    from ray.cluster_utils import Cluster

    node_size = {"num_cpus": 1, "object_store_memory": 200 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **node_size})
    second = cluster.add_node(**node_size)
    refused = run_command("serve", DROID, "--port", 0, "--replicas", 3, "--device", "cpu", RAY_ADDRESS=cluster.address)
    assert refused.returncode == 1 and "needs 3 CPUs, and Ray has 2" in refused.stderr

    with serve_process(DROID, *FLEET, env=os.environ | {"RAY_ADDRESS": cluster.address}) as server:
        assert len({replica["node"] for replica in replicas(server)}) == 2
        on_second = psutil.Process(second.all_processes["raylet"][0].process.pid).children(recursive=True)

        def lose_the_node():
            wait_for(lambda: server.status()["steps"]["kept"] >= 2)
            freeze_mid_step(server, among={process.pid for process in on_second})
            cluster.remove_node(second, allow_graceful=False)
            for process in on_second:
                if process.is_running():
                    process.kill()

        three_robots(server, lose_the_node)
        assert sorted(replica["state"] for replica in replicas(server)) == ["ready", "restarting"]
        cluster.add_node(**node_size)
        wait_until_both_are_ready(server)
        three_robots(server)
    cluster.shutdown()


@pytest.mark.slow
def test_without_the_flag_ray_is_never_imported(chunks):
    program = "import sys; sys.modules['ray'] = None; from dreamserve.cli import main; main()"
    with serve_process(DROID, "--device", "cpu", command=[sys.executable, "-c", program]) as server:
        chunks.play(server.robot(), [0])
        assert "replicas" not in server.status()
    command = [sys.executable, "-c", program, "serve", DROID, "--port", "0", "--replicas", "2"]
    assert "'fleet' extra" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.slow
@in_namespace
@pytest.mark.long
def test_a_replica_that_hangs_while_idle_holds_up_nobody_and_a_stop_waits_for_no_restart(chunks):
    with serve_process(DROID, *FLEET, "--step-timeout", 3600) as server:
        hung, working = (replica["pid"] for replica in replicas(server))
        os.kill(hung, signal.SIGSTOP)
        three_robots(server)

        robot = server.robot()
        robot.send(chunks.requests[0] | {"sampling_params": {"steps": 16}, "return_video": True})
        os.kill(freeze_mid_step(server, among={working}), signal.SIGKILL)
        wait_for(lambda: server.status()["queue"]["waiting"])
        server.process.terminate()
        assert (robot.close_code(), server.process.wait(PATIENCE)) == (1012, 0), server.log()


def test_replicas_must_agree_on_what_runs_but_not_on_their_gpu():
    runtime = {"device": "H100", "dtype": "bfloat16", "compile": True, "attention": "cudnn"}
    fleet = ReplicaReport(1, "node", {None: "weights"}, {}, {}, runtime, [], None, None)

    def differences(**changes):
        return replace(fleet, runtime=runtime | changes).differences(fleet)

    assert differences(device="H200") == []
    assert differences(attention="flash") == ["attention (flash, not cudnn; give all the same with --attention)"]
    assert differences(compile=False) == ["compile (False, not True; give all the same with --compile)"]


@pytest.mark.slow
@in_namespace
@pytest.mark.long
def test_a_mistake_of_the_policy_costs_a_fleet_one_request(chunks):
    prelude = """
        from dreamserve_dreamzero.policy import DreamZeroPolicy
        blocks = DreamZeroPolicy.blocks
        DreamZeroPolicy.blocks = lambda *given: 1 / 0 if given[2].sampling["seed"] == 13 else blocks(*given)
    """
    with serve_process(DROID, "--replicas", 1, "--device", "cpu", prelude=prelude) as server:
        (robot := server.robot()).send(chunks.requests[0] | {"seed": 13})
        assert "ZeroDivisionError" in robot.error(1011)
        assert chunks.play(server.robot(), [0]) == ["new"]


@pytest.mark.slow
@in_namespace
@pytest.mark.long
def test_the_manuals_recipe_for_a_cluster_and_what_can_go_wrong_with_it(tmp_path, chunks):
    recipe = (ROOT / "docs" / "fleet.md").read_text().split("## On a cluster")[1].split("```")[1]
    token, head, node, serve = (shlex.split(line, comments=True) for line in recipe.splitlines()[1:])
    for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME"):
        os.environ.pop(name, None)
    os.environ.update(HOME=str(tmp_path), RAY_TMPDIR=tempfile.mkdtemp())

    def ray(words, *more, **environment):
        words = [Path(sys.executable).with_name("ray"), *(word.replace("HEAD", "127.0.0.1") for word in words[1:])]
        subprocess.run([*words, *more], check=True, env=os.environ | environment, timeout=300)

    def refusal(*flags):
        result = run_command("serve", DROID, "--port", 0, "--replicas", 1, *flags, RAY_ADDRESS="auto")
        assert result.returncode == 1
        return result.stderr

    small = ["--node-ip-address=127.0.0.1", "--object-store-memory=100000000"]  # all that this machine adds
    ray(token)
    ray(head, *small, "--num-cpus=0")
    assert "needs 1 GPUs, and Ray has 0; start its nodes first" in refusal()

    (broken := tmp_path / "broken").mkdir()
    (broken / "dreamserve_client.py").write_text("raise ModuleNotFoundError('not on this node')")
    ray(node, *small, "--num-cpus=0", "--num-gpus=1", PYTHONPATH=str(broken))
    assert "cannot start (ModuleNotFoundError: not on this node)" in refusal()

    ray(node, *small, "--num-cpus=1")
    (tmp_path / "key").write_text("open-sesame")
    own = {"MODEL": DROID, "32": 1, "key": tmp_path / "key", "state": tmp_path / "state"}
    words, environment = [own.get(word, word) for word in serve[3:]], os.environ | dict([serve[0].split("=")])
    with serve_process(*words, "--device", "cpu", env=environment) as server:
        chunks.play(server.robot(additional_headers={"Authorization": "Api-Key open-sesame"}), range(2), session_id="a")
        assert f"compiled code: {tmp_path}/.cache/dreamserve/inductor" in server.log()
        assert "other jobs hold 1 of Ray's 1" in refusal("--device", "cpu", "--state-dir", "none")


@pytest.mark.slow
@in_namespace
@pytest.mark.long
def test_a_replica_gets_its_share_of_the_cores():
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    with serve_process(DROID, "--replicas", 1, "--device", "cpu", env=environment) as server:
        assert f"threads: {len(os.sched_getaffinity(0))};" in server.log()
