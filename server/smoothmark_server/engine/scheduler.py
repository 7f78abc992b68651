"""Selecting the sequences of the next engine step.

Most sequences finish long before `max_tokens`, so the KV cache is not reserved for all of it. If the running sequences
outgrow the cache, some are preempted. Whatever the cache evicts meanwhile is recomputed when they resume.
"""

from collections import deque
from collections.abc import Callable, Sequence

from smoothmark_server.engine.sequence import SequenceState

MAX_ONE_TOKEN_SEQUENCES = 128  # Per step, because their logits are all in memory at once.
RESERVED_OUTPUT_TOKENS = 256  # Reserved at admission. Most sequences need no more, and are never preempted.
TIME_SLICE_TOKENS = 512  # A sequence then yields to waiting ones. A shorter slice would cause too much recomputation.
SHORT_OUTPUT_TOKENS = 32  # A sequence with at most this `max_tokens` finishes quickly, so it may preempt a long one.
SHORT_SLOT_DIVISOR = 4  # Short sequences preempt for only one slot in four, so that long ones do not starve.


class ScheduledBatch:
    """The sequences of one step, and the slots and KV cache tokens that they use."""

    def __init__(self, max_running: int, cache_tokens: int) -> None:
        self._max_running, self._cache_tokens = max_running, cache_tokens
        self.sequences: list[SequenceState] = []
        self.used_slots = self._used_tokens = self._reserved_tokens = 0  # One-token sequences count toward none.

    def add_running(self, running: Sequence[SequenceState]) -> list[SequenceState]:
        """Add the sequences that still fit, and return the others, which must be preempted."""
        return [state for state in running if not self._try_add(state, self._used_tokens + _count_tokens(state))]

    def try_add_waiting(self, sequence: SequenceState) -> bool:
        return self._try_add(sequence, self._reserved_tokens + _count_reserved_tokens(sequence))

    def _try_add(self, sequence: SequenceState, required_tokens: int) -> bool:
        if _is_one_token(sequence):
            if len(self.sequences) - self.used_slots >= MAX_ONE_TOKEN_SEQUENCES:
                return False
        elif self.used_slots >= self._max_running or required_tokens > self._cache_tokens:
            return False
        else:
            self.used_slots += 1
            self._used_tokens += _count_tokens(sequence)
            self._reserved_tokens += _count_reserved_tokens(sequence)
        self.sequences.append(sequence)
        return True


class Scheduler:
    """Not thread-safe: the engine holds its lock during every call."""

    def __init__(self, max_running: int, cache_tokens: int) -> None:
        self._max_running, self._cache_tokens = max_running, cache_tokens
        self._waiting: deque[deque[SequenceState]] = deque()  # One queue for each request, served round-robin.
        self._running: dict[SequenceState, int] = {}  # Maps to the length at which the time slice expires.

    def __len__(self) -> int:
        return sum(not sequence.is_finished for sequence in self._running) + sum(map(len, self._waiting))

    def add_request(self, sequences: Sequence[SequenceState]) -> None:
        self._waiting.append(deque(sequences))

    def remove_aborted(self) -> None:
        self._waiting = deque(queue for queue in self._waiting if not queue[0].is_aborted)

    def schedule_batch(self) -> list[SequenceState]:
        """Schedule short sequences, then those within their time slice, waiting ones, and those whose slice expired."""
        running = [sequence for sequence in self._running if sequence.needs_forward_pass]
        long = [sequence for sequence in running if not _is_short(sequence)]
        batch, short_slots = (
            ScheduledBatch(self._max_running, self._cache_tokens),
            self._max_running // SHORT_SLOT_DIVISOR,
        )

        preempted = batch.add_running(list(filter(_is_short, running)))
        self._admit_waiting(batch, lambda state: _is_short(state) and batch.used_slots < short_slots, may_reorder=True)
        preempted += batch.add_running([state for state in long if len(state.token_ids) < self._running[state]])
        self._admit_waiting(batch, lambda state: not preempted or _is_one_token(state))
        expired = batch.add_running([state for state in long if len(state.token_ids) >= self._running[state]])

        for sequence in preempted + expired:
            sequence.is_prefilled = False
        self._waiting.extendleft(deque([sequence]) for sequence in reversed(preempted))
        self._waiting.extend(deque([sequence]) for sequence in expired)
        self._running = {
            sequence: self._running.get(sequence, len(sequence.token_ids) + TIME_SLICE_TOKENS)
            for sequence in batch.sequences
        }
        return batch.sequences

    def _admit_waiting(
        self, batch: ScheduledBatch, is_eligible: Callable[[SequenceState], bool], may_reorder: bool = False
    ) -> None:
        """Add one sequence from each queue, round-robin.

        Unless `may_reorder`, a multi-token sequence that does not fit blocks later ones, which could starve it.
        """
        skipped: deque[deque[SequenceState]] = deque()
        is_blocked = False
        while self._waiting:
            queue = self._waiting.popleft()
            needs_slot = not _is_one_token(queue[0])
            if not is_eligible(queue[0]) or (is_blocked and needs_slot):
                skipped.append(queue)
            elif batch.try_add_waiting(queue[0]):
                queue.popleft()
                if queue:
                    self._waiting.append(queue)
            else:
                is_blocked |= needs_slot and not may_reorder
                skipped.append(queue)
        self._waiting = skipped


def _is_one_token(sequence: SequenceState) -> bool:
    """Such a sequence uses the KV cache for one step only. This includes one that only echoes its prompt."""
    return sequence.params.max_tokens <= 1


def _is_short(sequence: SequenceState) -> bool:
    return sequence.params.max_tokens <= SHORT_OUTPUT_TOKENS


def _count_tokens(sequence: SequenceState) -> int:
    return len(sequence.token_ids) + sequence.has_pending_output


def _count_reserved_tokens(sequence: SequenceState) -> int:
    """The last output token is never passed to the model, so it needs no KV cache entry."""
    max_length = len(sequence.prompt_token_ids) + sequence.params.max_tokens - 1
    return min(len(sequence.token_ids) + RESERVED_OUTPUT_TOKENS, max_length)
