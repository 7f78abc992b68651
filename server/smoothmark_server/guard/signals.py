"""Extracting abuse signals from a prompt, given the same client's recent prompts.

A position is the number of prompts that the client had sent before a prompt. Distances are differences of positions.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cachetools import LRUCache

from smoothmark_server.guard.fingerprints import PromptFingerprint, RequestFingerprint

BIAS_SWEEP, REPEATED_PROMPT, NEIGHBORING_PROMPTS = "bias_sweep", "repeated_prompt", "neighbouring_prompts"
REASON_DESCRIPTIONS = {
    BIAS_SWEEP: "the client keeps changing logit_bias, or sends it with token-id prompts and a small max_tokens",
    REPEATED_PROMPT: "the client samples many short completions of the same prompt",
    NEIGHBORING_PROMPTS: "the client requests short completions of prompts that differ only in their last tokens",
}
HISTORY_WINDOW = 512  # An attack that interleaves many texts returns to each within this distance.
MAX_RETRIES = 8  # Exceeds any SDK's retry count, and the sample count of a typical majority vote.
MAX_RETRY_DISTANCE = 4  # More distant duplicates are a common question, unless their seeds differ.
MAX_RETRY_SECONDS = 2  # Duplicates at a longer interval are a health check.
MIN_TEMPLATE_USES = 12  # A growing text uses each prefix for at most 9 steps, but a template's prefix stays in use.
MAX_STEP_DISTANCE = 64  # At a greater distance, benign texts often have a common prefix.
MAX_RECORDS = 150_000  # For all clients together, about 80 MB.


class AbuseSignal(NamedTuple):
    reason: str | None = None  # None for a benign prompt.
    weight: int = 1  # The number of completions that the signal represents.


class _Occurrence(NamedTuple):
    position: int


class _RepeatRecord(NamedTuple):
    position: int
    sample_count: int
    seed_hash: int
    time: float


class _PrefixRecord(NamedTuple):
    position: int
    use_count: int
    suffix_length: int  # The number of units that followed the prefix.
    suffix_hash: int
    last_unit_hash: int
    text_hash: int


class SignalExtractor:
    def __init__(self) -> None:
        self._records: LRUCache[int, Any] = LRUCache(MAX_RECORDS)

    def extract_signals(
        self, client_id: int, position: int, request: RequestFingerprint, now: float
    ) -> Iterator[AbuseSignal]:
        """Yield a signal for each fingerprinted prompt, or one if there is none. `position` is the first prompt's."""
        has_bias = request.bias_hash is not None
        is_new_bias = has_bias and self._record_bias(hash((client_id, BIAS_SWEEP, request.bias_hash)), position)
        if not request.prompts:
            yield AbuseSignal(BIAS_SWEEP if is_new_bias else None)
        for index, prompt in enumerate(request.prompts):
            repeat_key = hash((client_id, _RepeatRecord, prompt.prefix_hashes[0]))
            sample_count = self._count_samples(repeat_key, position + index, request, now)
            # A classifier also uses a bias, for its labels, but the bias is constant and the prompts are text.
            if (is_new_bias and index == 0) or (has_bias and not prompt.is_text):
                yield AbuseSignal(BIAS_SWEEP)
            elif sample_count > MAX_RETRIES:
                yield AbuseSignal(REPEATED_PROMPT, min(request.n, sample_count - MAX_RETRIES))
            else:
                is_repeat = sample_count > request.n
                yield self._get_neighbor_signal(client_id, position + index, prompt, is_repeat, is_batched=index > 0)

    def _record_bias(self, key: int, position: int) -> bool:
        """Record a use of a logit bias, and return whether the bias is new."""
        previous, self._records[key] = self._get_recent_record(key, position), _Occurrence(position)
        return previous is None

    def _count_samples(self, key: int, position: int, request: RequestFingerprint, now: float) -> int:
        """Return the number of completions of one prompt in the client's current run of repeats."""
        sample_count = request.n
        if previous := self._get_recent_record(key, position):
            is_consecutive = (
                position - previous.position <= MAX_RETRY_DISTANCE and now - previous.time < MAX_RETRY_SECONDS
            )
            if is_consecutive or request.seed_hash != previous.seed_hash:
                sample_count += previous.sample_count
        self._records[key] = _RepeatRecord(position, sample_count, request.seed_hash, now)
        return sample_count

    def _get_neighbor_signal(
        self, client_id: int, position: int, prompt: PromptFingerprint, is_repeat: bool, is_batched: bool
    ) -> AbuseSignal:
        key = hash((client_id, NEIGHBORING_PROMPTS, prompt.prefix_hashes[0]))
        if self._has_neighbor(client_id, position, prompt):
            self._records[key] = _Occurrence(position)
            return AbuseSignal(NEIGHBORING_PROMPTS)
        if is_repeat and self._get_recent_record(key, position):
            # This is another sample for an attack step, or a retry. Within a batch it cannot be a retry.
            return AbuseSignal(NEIGHBORING_PROMPTS) if is_batched else AbuseSignal(weight=0)
        return AbuseSignal()

    def _has_neighbor(self, client_id: int, position: int, prompt: PromptFingerprint) -> bool:
        """Record the prompt's prefixes, and return whether a recent prompt differs from it only in the last units."""
        has_neighbor = False
        for suffix_length, prefix_hash in enumerate(prompt.prefix_hashes):
            key, use_count = hash((client_id, _PrefixRecord, prefix_hash)), 1
            if previous := self._get_recent_record(key, position):
                if suffix_length == previous.suffix_length == 0:
                    return not prompt.is_text or prompt.text_hash != previous.text_hash
                use_count += previous.use_count
                has_neighbor = (
                    has_neighbor or not prompt.is_text or _is_attack_step(prompt, position, suffix_length, previous)
                )
            suffixes = prompt.suffix_hashes
            self._records[key] = _PrefixRecord(
                position, use_count, suffix_length, suffixes[suffix_length], suffixes[1], prompt.text_hash
            )
        return has_neighbor

    def _get_recent_record(self, key: int, position: int) -> Any:
        record = self._records.get(key)
        return record if record and 0 <= position - record.position <= HISTORY_WINDOW else None


def _is_attack_step(prompt: PromptFingerprint, position: int, suffix_length: int, previous: _PrefixRecord) -> bool:
    """Distinguish an attack from classification, whose template keeps both its prefix and its last word in use."""
    differs_in_last_unit = max(suffix_length, previous.suffix_length) <= 1
    has_inserted_unit = suffix_length > 0 and prompt.suffix_hashes[suffix_length - 1] == previous.suffix_hash
    has_advanced = (
        previous.use_count < MIN_TEMPLATE_USES
        and previous.last_unit_hash != prompt.suffix_hashes[1]
        and position - previous.position <= MAX_STEP_DISTANCE
    )
    return differs_in_last_unit or has_inserted_unit or has_advanced
