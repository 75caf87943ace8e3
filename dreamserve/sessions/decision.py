"""Whether a step continues its session. It is a pure function: all the waiting has been done before it.

A numbered step needs no guessing: 0 starts, the next one runs, the last one is repeated, and any other is refused.

An id's owner is the connection whose request under it was accepted last. A connection that has been the owner, and is
no longer, is refused. A newcomer continues the history only if it can be the same robot: it repeats the last request,
or else the owner is gone and no two robots have ever been seen with that id.
"""

from dataclasses import dataclass

from dreamserve.protocol.step import Chunk, Step
from dreamserve.sessions.owner import SessionOwner
from dreamserve.sessions.session import Session
from dreamserve_client.errors import HISTORY_IS_LOST

IN_USE = "another live connection was using its id; give each robot its own"
SHARED = "two robots have used its id, and this connection could be either; give each robot its own"
OTHER_MODEL = "its history is from other weights, another adapter or another precision"
_UNKNOWN = "the server has no episode under its id, as after a reset, or a restart with --state-dir none"


@dataclass(frozen=True)
class Run:
    last: Chunk


@dataclass(frozen=True)
class Repeat:
    last: Chunk


@dataclass(frozen=True)
class Restart:
    loss: str | None = None  # why, if the robot may have meant to go on
    shared: bool = False  # this shows that two robots use the id


@dataclass(frozen=True)
class Refuse:
    message: str
    cause: str
    shared: bool = False


def is_retry(session: Session, owner: SessionOwner, step: Step, identity: str) -> bool:
    """On one connection, equal bytes are a new step unless they hold its number."""
    if not (session.last and step.digest and (step.index or session.owner is not owner)):
        return False
    same = (session.last.step.digest, session.last.journal.identity) == (step.digest, identity)
    return same and not owner.has_reset(session.key)


def decide(session: Session, owner: SessionOwner, step: Step, identity: str) -> Run | Repeat | Restart | Refuse:
    """`identity` is the model's. If the session has another owner, that one has just answered a ping."""
    last = session.last
    if session.was_taken_from(owner):  # so the newcomer was no retry of this robot's
        taken = f"session_id {step.session_id!r} has been taken over by another connection; give each robot its own id"
        return Refuse(taken, "ownership", shared=True)
    if last and is_retry(session, owner, step, identity):
        return Repeat(last)
    if session.owner is not owner:
        if session.owner:
            return _start_over(step, IN_USE, shared=True)
        if owner.has_reset(session.key):  # a history that is there all the same is another robot's
            return _start_over(step, None, shared=last is not None)
        # A client that stacks frames sends a single one only to begin, so this is its script run again.
        if last and last.step.stacked and not step.stacked and step.index is None:
            return Restart()
        if last and session.shared and step.index != 0:
            return _start_over(step, SHARED)
    if step.index == 0:
        return Restart()
    if last is None or last.journal.identity != identity:
        return _start_over(step, OTHER_MODEL if last else session.loss)
    if step.index not in (None, last.journal.step):
        return _start_over(step, f"'step_index' is {step.index}, and the server expects {last.journal.step}")
    if step.cameras != last.step.cameras:
        began = f"the cameras sent are {list(step.cameras)}, but this session began with {list(last.step.cameras)}"
        return Refuse(f"{began}; send the same cameras throughout, or reset", "cameras")
    if step.robot.commits and step.index and step.prompt != last.step.prompt:
        return Refuse(
            f"'prompt' has changed; expected {last.step.prompt!r:.80}, as this model takes one for the whole episode",
            "value",
        )
    return Run(last)


def _start_over(step: Step, loss: str | None, shared: bool = False) -> Restart | Refuse:
    """Unless the step says that its robot is in the middle of an episode."""
    if not (step.index or (step.follow and loss)):
        return Restart(loss, shared)
    if loss == IN_USE:
        return Refuse(f"{IN_USE}. The episode can go on only on that connection", "ownership", shared)
    return Refuse(f"{HISTORY_IS_LOST}: {loss or _UNKNOWN}. Start a new episode", "history", shared)
