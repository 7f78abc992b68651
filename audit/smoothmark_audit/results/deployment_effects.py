"""Describes what depends on the deployment's own traffic: detection in each kind of prompt, and lost diversity."""

from collections.abc import Iterator

from smoothmark_audit.results import verdicts
from smoothmark_audit.results.metrics import RepeatedRequestsResult
from smoothmark_audit.results.model import Advice, ScenarioResult

MAX_LISTED_KINDS = 8  # The report's table lists all of them.
MAX_DISTINCT_RATIO = 0.5  # Diversity is lost if the watermark leaves at most this fraction of the distinct replies.
MIN_OVERLAP_INCREASE = 0.25  # It is also lost if replies that differ somewhere share this much more of their text.


def describe_kinds(scenario: ScenarioResult) -> str:
    """Return a sentence with the flagged count of each kind, preceded by a space, or "" without kinds."""
    kinds = scenario.control.kinds if scenario.control else {}
    counts = [f"{name} {kind.flagged.count:,} of {kind.texts:,}" for name, kind in kinds.items() if kind.flagged]
    omitted = f" and {len(counts) - MAX_LISTED_KINDS:,} more" if len(counts) > MAX_LISTED_KINDS else ""
    return f" By kind: {', '.join(counts[:MAX_LISTED_KINDS])}{omitted}." if len(counts) > 1 else ""


def describe_diversity(diversity: RepeatedRequestsResult) -> str:
    watermarked, unwatermarked = diversity.watermarked, diversity.unwatermarked
    comparison = (
        f"against {unwatermarked.distinct_replies:,} and {unwatermarked.overlap:.0%} without the watermark"
        if unwatermarked
        else "and no unwatermarked ones could be compared"
    )
    return (
        f"{watermarked.replies:,} requests for {verdicts.format_count(watermarked.prompts, 'prompt')} gave "
        f"{verdicts.format_count(watermarked.distinct_replies, 'distinct text')} that overlap by "
        f"{watermarked.overlap:.0%}, {comparison}."
    )


def is_diversity_low(diversity: RepeatedRequestsResult) -> bool:
    """Without unwatermarked replies, the baseline is that all replies are distinct and have no overlap."""
    watermarked, baseline = diversity.watermarked, diversity.unwatermarked
    distinct_count, overlap = (baseline.distinct_replies, baseline.overlap) if baseline else (watermarked.replies, 0)
    return (
        watermarked.distinct_replies <= MAX_DISTINCT_RATIO * distinct_count
        or watermarked.overlap >= overlap + MIN_OVERLAP_INCREASE
    )


def advise_on_deployment(scenario: ScenarioResult) -> Iterator[Advice]:
    kinds = scenario.control.kinds if scenario.control else {}
    missed_kinds = [
        name for name, kind in kinds.items() if kind.flagged and kind.flagged.value <= verdicts.MAX_FLAGGED_FRACTION
    ]
    if 0 < len(missed_kinds) < len(kinds):
        yield Advice(
            title=f"Do not rely on the watermark for these kinds: {', '.join(missed_kinds[:MAX_LISTED_KINDS])}",
            why="The detector flagged at most a quarter of their texts, before any attack.",
            how="A short or predictable reply leaves a watermark too few choices.",
        )
    if not (diversity := scenario.diversity):
        return
    if is_diversity_low(diversity):
        yield Advice(
            title="Make repeated requests give different replies",
            why=describe_diversity(diversity),
            how="Under one key, a Gumbel scheme always continues a text in the same way, as temperature 0 does. "
            "SynthID, green lists and several keys leave room for chance.",
        )
    looping, baseline = diversity.watermarked.looping, diversity.unwatermarked and diversity.unwatermarked.looping
    if baseline and baseline.high is not None and looping.is_above(baseline.high):
        yield Advice(
            title="Stop the watermark from causing loops",
            why=f"{looping.count:,} of {looping.n:,} replies looped, against {baseline.count:,} without the watermark.",
            how="Use a wider context, or a scheme that leaves a repeated context unwatermarked.",
        )
