"""The demo's task as a benchmark of vla-eval. It has the model's own keys and units, for `--benchmark custom`."""

from typing import Any

from vla_eval.benchmarks.base import StepBenchmark, StepResult

from dreamserve.demo.cameras import CAMERAS, observe
from dreamserve.demo.tabletop import MOST_STEPS, Tabletop, scene


class TabletopBenchmark(StepBenchmark):
    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.seed = seed

    def get_tasks(self) -> list[dict[str, Any]]:
        return [{"name": "lift the right cup"}]

    def get_metadata(self) -> dict[str, Any]:
        return {"max_steps": MOST_STEPS}

    def reset(self, task: dict[str, Any]) -> Tabletop:
        self.table = scene(self.seed, task["episode_idx"])
        return self.table

    def make_obs(self, table: Tabletop, task: dict[str, Any]) -> dict[str, Any]:
        seen = observe(table)
        return {"images": {key: seen[key] for key in CAMERAS}, "states": table.pose, "task_description": table.prompt}

    def step(self, action: dict[str, Any]) -> StepResult:
        self.table.act(action["actions"])
        return StepResult(obs=self.table, reward=float(self.table.succeeded), done=self.table.is_over, info={})

    def get_step_result(self, step_result: StepResult) -> dict[str, Any]:
        return {"success": self.table.succeeded}
