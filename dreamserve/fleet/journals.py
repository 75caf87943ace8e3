"""A replica keeps the journals that it has made, so that only what a step adds travels between it and the front end.

Arrays are never changed once made, so one that is the same object as before is one that the other side has.
"""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from dreamserve.policy import Arrays
from dreamserve.protocol.step import Journal


@dataclass(frozen=True)
class JournalChange:
    """What a step did to its journal."""

    dropped: frozenset[str]
    added: Arrays
    taken: Mapping[str, str]  # the names that it gave to inputs of the request

    @classmethod
    def between(cls, before: Arrays, inputs: Arrays, after: Arrays) -> "JournalChange":
        new = {name: array for name, array in after.items() if name not in before or before[name] is not array}
        sent = {id(array): name for name, array in inputs.items()}
        taken = {name: sent[id(array)] for name, array in new.items() if id(array) in sent}
        added = {name: array for name, array in new.items() if name not in taken}
        return cls(frozenset(before.keys() - after.keys()), added, taken)

    def applied_to(self, before: Arrays, inputs: Arrays) -> Arrays:
        kept = {name: array for name, array in before.items() if name not in self.dropped}
        return {**kept, **self.added, **{name: inputs[source] for name, source in self.taken.items()}}


class HeldJournals:
    """The last journal of each episode. The front end releases them, and its own bounds hold here too."""

    def __init__(self, capacity: int, budget: int) -> None:
        self._capacity, self._budget = capacity, budget
        self._journals: OrderedDict[str, Journal] = OrderedDict()  # least recently used first
        self.nbytes = 0

    def __getitem__(self, episode: str) -> Journal:
        return self._journals[episode]

    def tags(self) -> dict[str, str]:
        return {episode: journal.tag for episode, journal in self._journals.items()}

    def keep(self, journal: Journal) -> None:
        """The newest stays whatever its size."""
        self.release(journal.episode)
        self._journals[journal.episode] = journal
        self.nbytes += journal.nbytes
        while len(self._journals) > 1 and (len(self._journals) > self._capacity or self.nbytes > self._budget):
            self.release(next(iter(self._journals)))

    def release(self, episode: str) -> None:
        if journal := self._journals.pop(episode, None):
            self.nbytes -= journal.nbytes
