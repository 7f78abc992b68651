"""The probe's result, and its serialization."""

from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from typing import Any, Self

import orjson

from smoothmark_attacker.state import StateField


class WatermarkFamily(StrEnum):
    FIXED_LIST = "fixed-list"  # All contexts share one green list.
    CONTEXT_LIST = "context-list"  # Each context has its own green list.
    SELF_HASH = "self-hash"  # Only the top candidates are biased.
    ENTROPY_GATED_LIST = "entropy-gated-list"  # Only high-entropy positions are biased, as in SWEET.
    REWEIGHTING = "reweighting"  # Some probabilities are zeroed and others doubled, as in DiPmark.
    TOURNAMENT = "tournament"  # Sampling is narrowed to a few tokens, as in SynthID.
    GUMBEL = "gumbel"  # The context determines the sampled token.


# Both the logprob tests and the text-only tests cover these.
COMMON_FAMILIES = tuple(
    family.value
    for family in (
        WatermarkFamily.FIXED_LIST,
        WatermarkFamily.CONTEXT_LIST,
        WatermarkFamily.TOURNAMENT,
        WatermarkFamily.GUMBEL,
    )
)


@dataclass(frozen=True)
class ProbeResult:
    """None means untested or undecided. The field names are those of the JSON output and of stored files."""

    green_list: bool | None = None
    context_width: int | None = None
    delta: float | None = None
    gamma: float | None = None
    head_only: bool | None = None  # Only the top candidates are biased, as in Self-Hash.
    additive: bool | None = None  # Contexts whose ids have the same sum share a green list.
    draws_differ: bool | None = None  # The sampled tokens do not follow the returned logprobs.
    twins_work: bool | None = None  # The target has under-trained tokens. If not, a weak or Self-Hash list may escape.
    watermark_found: bool | None = None  # This is never False, since no test without the key excludes every scheme.
    family: str | None = None  # A WatermarkFamily value.
    entropy_gate: float | None = None  # The highest entropy, in nats, of a position observed to be unwatermarked.
    context_in_reply: bool | None = None  # The context excludes the prompt, as in vLLM's scheme.
    first_tokens_marked: bool | None = None  # This is False if only a completion's later tokens are watermarked.
    field_opts_out: bool | None = None  # A request field disables the watermark.
    opt_out_field: dict[str, Any] | None = None  # That field, with its value.
    families_not_found: list[str] | None = None  # The families tested, if every test ran and was negative.
    delta_varies: bool | None = None  # δ differs between positions, and `delta` is its value at high entropy.

    def to_json(self) -> bytes:
        return orjson.dumps(asdict(self))

    @classmethod
    def from_json(cls, document: bytes) -> Self:
        """Parse `document`. Formats 1 and 2 stored negative tests as `watermark_found: false`, which is migrated."""
        result = cls(**orjson.loads(document))
        if result.watermark_found is False:
            return replace(result, watermark_found=None, families_not_found=list(COMMON_FAMILIES))
        return result

    def summarize_detection(self) -> dict[str, Any]:
        return {"watermark_found": self.watermark_found, "families_not_found": self.families_not_found}

    def format_removal_note(self) -> str:
        """Return the note for a run that found no watermark to remove."""
        return f"{self.format_conclusion()} No removal was applied, so check the texts with the key."

    def format_conclusion(self) -> str:
        if self.watermark_found:
            family = f"of the family {self.family}" if self.family else "of an unknown family"
            return f"A watermark {family} was found{', and its δ varies' if self.delta_varies else ''}."
        if not self.families_not_found:
            return "The tests were inconclusive, so the endpoint may have a watermark of any family."
        return (
            f"None of the families tested was found ({', '.join(self.families_not_found)}). The endpoint may have "
            "another watermark, such as a key sequence with a random shift, which only its key detects."
        )


# Declares a method's `probe_result` attribute as checkpoint state.
PROBE_RESULT_FIELD = StateField("probe_result", bytes, encode=ProbeResult.to_json, decode=ProbeResult.from_json)
