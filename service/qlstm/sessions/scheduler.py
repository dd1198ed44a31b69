"""Chooses what goes into the next batch. It knows no device and no session, only amounts of work."""

from collections import deque
from collections.abc import Container, Hashable
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

from qlstm.sessions.messages import SHORT_STEPS

T = TypeVar("T")

# How long a piece of sequences should take. An HTTP step may wait for one piece to run, and for another to be saved.
PIECE_SECONDS = 0.002
PIECE_STEPS = 256  # Steps cannot run in parallel, so they are capped even where many sessions would fit the time.
MIN_PIECE_WORK = 16


class BatchBudget(NamedTuple):
    """What one batch of a model can hold."""

    sessions: int
    work: int  # sessions x steps
    steps: int = PIECE_STEPS  # 1 for a model with a loop that is too heavy for one kernel
    prefers_single_steps: bool = False  # If so, a short row takes a batch for each step.

    @property
    def width(self) -> int:
        return min(self.sessions, self.work)

    def stride(self, steps: int) -> int:
        """How many steps of a short row each batch takes. It is 0 for a long row, which runs in pieces."""
        if self.steps == 1 or (self.prefers_single_steps and steps <= SHORT_STEPS):
            return 1
        return steps if steps <= min(SHORT_STEPS, self.steps, self.width) else 0


@dataclass(slots=True, eq=False)
class RunPart(Generic[T]):
    """Consecutive sessions of one run, few enough for a batch, and how far they have come."""

    run: T
    model: Hashable  # Only parts of one model may share a batch.
    budget: BatchBudget
    first: int
    sessions: int
    steps: int
    is_short: bool  # If not, it runs in pieces.
    position: int = 0
    fills_batch: bool = False  # Its pieces take all such parts that wait, however long one step of them takes.

    @property
    def stride(self) -> int:
        """The steps of its next batch, if it is short."""
        return min(self.budget.stride(self.steps), self.steps - self.position) if self.is_short else 0


class BatchPlan(NamedTuple, Generic[T]):
    """One batch: the next `steps` steps of each part."""

    parts: list[RunPart[T]]
    sessions: int
    steps: int


class Scheduler(Generic[T]):
    """Short rows go first and fill the device's queue. Sequences take turns, one short piece in flight at a time.

    Short rows of one length share a batch, which holds no more work than one of single steps.

    A model that feeds back takes short rows a step at a time, so rows of all those lengths share its batches. Even its
    smallest batch may take longer than a piece should, so its pieces get fewer steps, but never fewer sessions. Where a
    batch holds only one step, the steps of a sequence line up among the single steps too.
    """

    def __init__(self) -> None:
        self._short: deque[RunPart[T]] = deque()
        self._sequences: deque[RunPart[T]] = deque()
        self._piece_in_flight = False
        self._piece_is_due = False
        self._piece_work: dict[Hashable, int] = {}

    def add(
        self, run: T, model: Hashable, budget: BatchBudget, sessions: int, steps: int, piece_width: int | None = None
    ) -> None:
        """With a `piece_width` the run gives way: however short it is, it runs in pieces of that many sessions."""
        stride = 0 if piece_width else budget.stride(steps)
        width = min(budget.width // max(stride, 1), piece_width or sessions)
        fills_batch = budget.prefers_single_steps and not (stride or piece_width)
        for first in range(0, sessions, width):
            count = min(width, sessions - first)
            self._line_up(RunPart(run, model, budget, first, count, steps, stride > 0, fills_batch=fills_batch))

    def remove(self, runs: Container[T]) -> None:
        """Plans no more for these runs. A part of theirs that is in flight comes back with `done`."""
        self._short = deque(part for part in self._short if part.run not in runs)
        self._sequences = deque(part for part in self._sequences if part.run not in runs)

    def next(self) -> BatchPlan[T] | None:
        may_cut = bool(self._sequences) and not self._piece_in_flight
        if self._short and not (may_cut and self._piece_is_due):
            self._piece_is_due = True  # Steady single steps must not starve the sequences.
            head = self._short[0]
            return BatchPlan(*self._take(self._short, head.budget.width // head.stride), steps=head.stride)
        if not may_cut:
            return None
        self._piece_in_flight, self._piece_is_due = True, False
        head = self._sequences[0]
        work = min(self._piece_work.get(head.model, MIN_PIECE_WORK), head.budget.work)
        room = head.budget.width if head.fills_batch else min(work, head.budget.sessions)
        parts, sessions = self._take(self._sequences, room)
        left = min(part.steps - part.position for part in parts)
        return BatchPlan(parts, sessions, min(max(work // sessions, 1), PIECE_STEPS, head.budget.steps, left))

    def halve(self, plan: BatchPlan[T]) -> BatchPlan[T] | None:
        """Returns half of a plan that found no memory, and requeues the rest. Returns None for a single step."""
        parts, head = plan.parts, plan.parts[0]
        if plan.steps > 1:
            return plan._replace(steps=plan.steps // 2)
        if plan.sessions == 1:
            self._piece_in_flight &= head.is_short
            return None
        if len(parts) == 1:
            half = head.sessions // 2
            parts = [
                replace(head, sessions=half),
                replace(head, first=head.first + half, sessions=head.sessions - half),
            ]
        kept = parts[: len(parts) // 2]
        (self._short if head.is_short else self._sequences).extendleft(reversed(parts[len(kept) :]))
        return BatchPlan(kept, sum(part.sessions for part in kept), 1)

    def done(self, plan: BatchPlan[T], seconds: float) -> None:
        """Moves the parts of a finished batch on, and sizes the next piece by the time that this one took."""
        for part in plan.parts:
            part.position += plan.steps
            if part.position < part.steps:
                self._line_up(part)
        head = plan.parts[0]
        if not head.is_short:
            self._piece_in_flight = False
            before = self._piece_work.get(head.model, MIN_PIECE_WORK)
            fitting = int(plan.sessions * plan.steps * PIECE_SECONDS / max(seconds, 1e-6))
            # A quick piece that was short for lack of work is no reason to shrink.
            work = fitting if seconds > PIECE_SECONDS else max(before, min(fitting, 2 * before))
            self._piece_work[head.model] = max(work, MIN_PIECE_WORK)

    def _line_up(self, part: RunPart[T]) -> None:
        (self._short if part.is_short else self._sequences).append(part)

    @staticmethod
    def _take(queue: deque[RunPart[T]], room: int) -> tuple[list[RunPart[T]], int]:
        """Takes the oldest part, and then those of its model and stride while they fit."""
        head = queue.popleft()
        taken, sessions = [head], head.sessions
        passed = []
        while queue and sessions + queue[0].sessions <= room:
            part = queue.popleft()
            if part.model == head.model and part.stride == head.stride and part.fills_batch == head.fills_batch:
                taken.append(part)
                sessions += part.sessions
            else:
                passed.append(part)
        queue.extendleft(reversed(passed))
        return taken, sessions
