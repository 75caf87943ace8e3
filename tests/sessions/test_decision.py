"""`decide`, as a table. The session has taken two steps, of which the last had stacked frames."""

from dataclasses import replace

import numpy as np
import pytest

from dreamserve.protocol.step import Chunk, Journal, Step
from dreamserve.sessions.decision import IN_USE, OTHER_MODEL, SHARED, Refuse, Repeat, Restart, Run, decide
from dreamserve.sessions.owner import SessionOwner
from dreamserve.sessions.session import History, Session

NEXT = Step(session_id="arm", digest="next", cameras=("wrist",), stacked=True)
LAST = Chunk(Journal("weights", step=2), np.zeros(0), 1, "kept", 0.0, step=replace(NEXT, digest="last"))
RUN, REPEAT, AGAIN = Run(LAST), Repeat(LAST), {"digest": "last"}

# Who asks, what is special about the session, what about the step, and the decision or the cause of its refusal.
TABLE = [
    ("owner", "", {}, RUN),
    ("owner", "", AGAIN, RUN),
    ("owner", "", {"index": 2}, RUN),
    ("owner", "", {"index": 1} | AGAIN, REPEAT),
    ("owner", "", {"index": 1}, "history"),
    ("owner", "", {"index": 3}, "history"),
    ("owner", "", {"index": 0}, Restart()),
    ("owner", "", {"stacked": False}, RUN),
    ("owner", "", {"cameras": ("head",)}, "cameras"),
    ("owner", "shared", {}, RUN),
    ("owner", "other weights", {}, Restart(OTHER_MODEL)),
    ("owner", "other weights", {"index": 2}, "history"),
    ("owner", "lost", {}, Restart("it was evicted")),
    ("owner", "lost", {"index": 0}, Restart()),
    ("owner", "lost", {"index": 2}, "history"),
    ("displaced", "in use", AGAIN, "ownership"),
    ("newcomer", "", {}, RUN),
    ("newcomer", "", AGAIN, REPEAT),
    ("newcomer", "", {"stacked": False}, Restart()),
    ("newcomer", "", {"stacked": False, "index": 2}, RUN),
    ("newcomer", "empty", {}, Restart()),
    ("newcomer", "empty", {"index": 2}, "history"),
    ("newcomer", "other weights", AGAIN, Restart(OTHER_MODEL)),
    ("newcomer", "in use", AGAIN, REPEAT),
    ("newcomer", "in use", {}, Restart(IN_USE, shared=True)),
    ("newcomer", "in use", {"index": 2}, "ownership"),
    ("newcomer", "shared", AGAIN, REPEAT),
    ("newcomer", "shared", {}, Restart(SHARED)),
    ("newcomer", "shared", {"index": 0}, Restart()),
    ("newcomer", "shared", {"index": 2}, "history"),
    ("has reset", "", AGAIN, Restart(shared=True)),
    ("has reset", "empty", {}, Restart()),
]


@pytest.mark.parametrize(("who", "state", "changes", "expected"), TABLE)
def test_the_decision(who, state, changes, expected):
    owner, session = SessionOwner(), Session("key", History.IN_MEMORY, LAST, shared=state == "shared")
    session.owner = owner if who == "owner" else SessionOwner() if state == "in use" else None
    if who != "newcomer":
        owner.note_reset("key") if who == "has reset" else owner.note_step("key")
    if state in ("lost", "empty"):
        session.leave_memory(*(History.LOST, "it was evicted") if state == "lost" else (History.EMPTY,))
    before = vars(session).copy()
    decision = decide(session, owner, replace(NEXT, **changes), "others" if state == "other weights" else "weights")
    assert (decision.cause if isinstance(decision, Refuse) else decision) == expected and vars(session) == before
