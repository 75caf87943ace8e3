"""One server's part in an evaluation, whether it is there now or its results were saved."""

from dataclasses import dataclass

from dreamserve.evaluation.checks import Checked
from dreamserve.evaluation.dataset import Dataset, Episode
from dreamserve.evaluation.demonstration import Demonstration
from dreamserve.evaluation.matching import Match
from dreamserve.evaluation.results import Results
from dreamserve.evaluation.servers import Server
from dreamserve.robot import Robot


@dataclass(frozen=True)
class Run:
    name: str  # A, B, ...
    server: Server | None  # None: the results were saved
    results: Results
    dataset: Dataset
    match: Match
    checked: Checked

    @property
    def robot(self) -> Robot:
        return self.results.description.robot

    def demonstration(self, episode: Episode) -> Demonstration:
        return Demonstration(self.dataset, episode, self.match, self.robot)
