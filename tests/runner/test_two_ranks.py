"""One guidance branch on each of two processes, here on the CPU over gloo."""

import os
from dataclasses import replace

import psutil
import pytest
import torch

from dreamserve.runner import start
from tests.support.checkpoints import make_runner
from tests.support.episodes import CHECKPOINTS, DROID, episode
from tests.support.robots import PATIENCE
from tests.support.servers import serve_process, wait_for

pytestmark = pytest.mark.real_model


def second_rank(server):
    (child,) = (
        child for child in psutil.Process(server.process.pid).children() if "spawn_main" in str(child.cmdline())
    )
    return child


@pytest.mark.slow
def test_two_ranks_give_the_recorded_actions_until_one_dies(chunks):
    adapter = f"tuned={CHECKPOINTS / 'droid-lora'}"
    linger = "from dreamserve.server import lifecycle; lifecycle.LINGER_SECONDS = 3600"
    with serve_process(DROID, "--device", "cpu,cpu", "--kv-blocks", 7, "--adapter", adapter, prelude=linger) as server:
        for name in ("prompts", "single-frames", "uneven-frames", *(f"steps-{n}" for n in (5, 6, 7, 16, "adaptive"))):
            episode(name).play(server.robot("/?history=on"), sampling_params={"steps": episode(name).steps})
        episode("guidance-1").play(server.robot(), sampling_params={"guidance_scale": 1})
        server.robots.close()

        first, second, histories = server.robot(), server.robot(), set()
        for call in range(5):
            histories |= {*chunks.play(first, [call], return_video=call == 1)}
            histories |= {*episode("lora").play(second, [call], adapter="tuned")}
        assert histories == {"new", "kept", "rebuilt"} and server.blocks_held() == 2
        assert {socket.laddr.ip for socket in second_rank(server).net_connections()} == {"127.0.0.1"}

        second_rank(server).suspend()
        first.send(chunks.requests[5])
        wait_for(lambda: server.status()["queue"]["running"])
        second_rank(server).kill()
        first.error(1011)
        assert server.http("/health")[0] == 503
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 1


@pytest.mark.slow
@pytest.mark.long
def test_two_ranks_fall_back_to_eager_together_and_end_together(chunks, tmp_path):
    no_compiler = os.environ | {"CXX": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    with serve_process(DROID, "--device", "cpu,cpu", "--compile", "true", env=no_compiler) as server:
        assert "serving in eager mode" in server.log()
        chunks.play(server.robot(), range(3))
        follower = second_rank(server)
        server.process.kill()
        wait_for(lambda: not follower.is_running() or follower.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.slow
def test_the_pool_is_sized_after_the_ranks_have_met_from_the_one_with_less_memory(monkeypatch):
    measured, inspect = [], start.inspect_machine

    def roomy(*given, **options):
        measured.append(torch.distributed.is_initialized())
        return replace(inspect(*given, **options), memory_bytes=1 << 50)

    monkeypatch.setattr(start, "inspect_machine", roomy)
    runner = make_runner(DROID, device="cpu,cpu")
    runner.second_rank.stop(leave_group=True)
    assert measured == [True] and runner.plan.machine.memory_bytes == runner.second_rank.memory_bytes < 1 << 50
