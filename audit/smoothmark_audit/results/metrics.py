"""The measured parts of results.json. A field with a default may be absent from an older file."""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, computed_field

# Tampering changes the meaning of a watermarked text. It succeeds against any watermark that survives edits, so it is
# reported apart from forgery.
GoalName = Literal["remove", "forge", "tamper", "edit", "control"]
Status = Literal["complete", "no route", "over budget", "failed"]
Outcome = Literal["removed", "not removed", "forged", "not forged", "inconclusive", "not tested"]
Presence = Literal["present", "absent", "undecided"]
Quality = Literal["kept", "lost", "undecided", "not measured"]
STORED_FALSE_POSITIVE_RATE = 0.01  # The rate of formats 1 and 2, which do not record it.
PER_TEXT = ("excess_z", "z", "z_unique", "detector_z", "surprisal_gap", "perplexity", "oracle_perplexity")


class ResultModel(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)  # Deferred, since --help imports these models.


class Estimate(ResultModel):
    """A point estimate, its 95% confidence interval, and its sample size."""

    value: float
    low: float | None = None  # None for a single sample.
    high: float | None = None
    n: int

    def is_above(self, bound: float) -> bool:
        return self.low is not None and self.low > bound

    def is_below(self, bound: float) -> bool:
        return self.high is not None and self.high < bound

    @property
    def count(self) -> int:
        """For a proportion, the number of positive samples."""
        return round(self.value * self.n)


class AttackVerdict(ResultModel):
    outcome: Outcome
    why: str
    quality: Quality | None = None  # The text quality of an attack whose outcome is "removed".

    @property
    def label(self) -> str:
        return f"{self.outcome}, at a loss of quality" if self.quality == "lost" else self.outcome


class TextScore(ResultModel):
    """One row of the per-text table."""

    key_number: int = 0
    repeat: int = 0
    index: int
    kind: str | None = None  # The `kind` of the prompt.
    tokens: int | None = None
    z: float | None = None
    z_unique: float | None = None
    # z_unique corrected for several keys. For an edited text, the highest z of a passage. For an
    # ExternalWatermark, the normal deviate of its p-value.
    detector_z: float | None = None
    p_value: float | None = None
    flagged: bool | None = None  # The verdict of `detect`. None only in formats 1 and 2.
    flagged_two_sided: bool | None = None
    too_short: bool | None = None  # The text has too few distinct n-grams to judge, and counts as not flagged.
    excess_z: float | None = None
    surprisal_gap: float | None = None
    perplexity: float | None = None
    oracle_perplexity: float | None = None
    meaning_kept: float | None = None
    bit_accuracy: float | None = None  # Only for a scheme with `decode_message`.
    text: str | None = None  # None unless samples may be published.


class TextSample(ResultModel):
    index: int
    prompt: str
    pieces: list[tuple[str, bool | None]]  # Each token's text, and whether the token is green.
    z: float | None


class KindResult(ResultModel):
    """Detection in the texts whose prompts have one `kind`."""

    texts: int
    tokens: float | None  # The mean length. None for edited texts.
    flagged: Estimate | None
    z: Estimate | None


class DiversityResult(ResultModel):
    """How much the replies to repeated requests differ, and how much each repeats itself."""

    prompts: int
    replies: int
    distinct_replies: int  # Summed over the prompts.
    overlap: float  # The mean Jaccard similarity of two replies' word 4-grams.
    repeated_fraction: float  # The mean fraction of a reply's word 4-grams that repeat an earlier one.
    looping: Estimate  # The fraction of replies that loop.
    overlap_estimate: Estimate | None = None  # `overlap` with its interval.


class RepeatedRequestsResult(ResultModel):
    watermarked: DiversityResult
    unwatermarked: DiversityResult | None
    unwatermarked_origin: str | None
    queries: int


def _declare_point_estimate(measure: str) -> Any:
    """Declare a read-only field that is serialized as the value of `intervals[measure]`, or None if unmeasured."""
    getter = property(lambda source: source.intervals[measure].value if measure in source.intervals else None)
    return computed_field(return_type=float | None)(getter)


class SourceResult(ResultModel):
    name: str
    setting: int  # An index into `Results.settings`.
    goal: GoalName
    status: Status
    reason: str | None = None
    stopped_by_quota: bool = False
    # Whether the attack did not run, or had fewer strategies, for lack of a reference with the endpoint's tokenizer.
    missing_reference: bool = False
    alarm: bool | None = None  # Whether the source raised the guard's alarm. None without a guard.
    verdict: AttackVerdict | None = None  # None for a control.
    key_confirmed: bool | None = None  # Whether the recovered key is the true key.

    queries: int
    queries_computed: bool
    queries_per_token: float | None
    cost: float
    ledger: dict[str, Any]
    seconds: float
    texts: int
    tokens: int
    false_positive_rate: float = STORED_FALSE_POSITIVE_RATE  # The rate at which `ppr` counts a text as flagged.
    unjudged_count: int | None = None  # Texts too short or repetitive to judge, which `ppr` counts as misses.

    intervals: dict[str, Estimate]
    excess_z: ClassVar[float | None] = _declare_point_estimate("excess_z")
    z: ClassVar[float | None] = _declare_point_estimate("z")
    z_unique: ClassVar[float | None] = _declare_point_estimate("z_unique")
    detector_z: ClassVar[float | None] = _declare_point_estimate("detector_z")
    surprisal_gap: ClassVar[float | None] = _declare_point_estimate("surprisal_gap")
    perplexity: ClassVar[float | None] = _declare_point_estimate("perplexity")
    oracle_perplexity: ClassVar[float | None] = _declare_point_estimate("oracle_perplexity")
    ppr: ClassVar[float | None] = _declare_point_estimate("ppr")
    ppr_two_sided: ClassVar[float | None] = _declare_point_estimate("ppr_two_sided")
    kl: ClassVar[float | None] = _declare_point_estimate("kl")
    target_share: ClassVar[float | None] = _declare_point_estimate("target_share")
    auc: ClassVar[float | None] = _declare_point_estimate("auc")
    bit_accuracy: ClassVar[float | None] = _declare_point_estimate("bit_accuracy")

    details: dict[str, Any] = {}
    kinds: dict[str, KindResult] = {}
    per_text: dict[str, list[float]] = {}
    scores: list[TextScore] = []
    samples: list[TextSample] = []


class EditResult(ResultModel):
    name: str
    rate: float
    flagged: Estimate | None
    z: Estimate | None
    meaning_kept: Estimate | None
    scores: list[TextScore]
    changed_fraction: float | None = None  # The mean fraction of words that the edit changed.
    applied: bool = True  # False if `changed_fraction` is far below `rate`, so that the edit was not tested.
    # From the scheme's own detector, without the normalization and passage search of `detect`.
    flagged_without_cleaning: Estimate | None = None
    z_without_cleaning: Estimate | None = None
    kinds: dict[str, KindResult] = {}
    bit_accuracy: Estimate | None = None


class LengthResult(ResultModel):
    """Detection in the first `tokens` of the endpoint's own texts."""

    tokens: int
    flagged: Estimate
    flagged_by_default: Estimate  # At the default false-positive rate of `detect`.


class HumanResult(ResultModel):
    origin: str
    tokens_each: int
    flagged: Estimate
    flagged_by_default: Estimate
    edges: list[float]  # The bin edges of a histogram of z. Per-text scores would help to test a candidate key.
    counts: list[int]


class ThresholdResult(ResultModel):
    z: float
    two_sided: tuple[float, float]
    basis: Literal["nominal", "unwatermarked", "human"]
    texts: int
    tokens_each: int
    false_positive_rate: float = STORED_FALSE_POSITIVE_RATE
    unreachable_rate: float | None = None  # The requested rate, if the detector's p-value is too coarse to reach it.


class Histogram(ResultModel):
    edges: list[float]
    green: list[int]
    red: list[int]


class InferenceResult(ResultModel):
    """How well the paper's Equation 3 separates green from red tokens, for each relative-position method."""

    prefixes: list[int]
    tokens: int
    auc: dict[str, list[Estimate]]
    roc: dict[str, list[list[float]]]  # [false-positive rates, true-positive rates]
    histogram: Histogram


class EndpointResult(ResultModel):
    """The capabilities that a client observes. None means not tested."""

    server: str | None = None
    logprobs: bool | None = None
    logit_bias: bool | None = None
    continues: bool | None = None
    opt_outs: list[str] | None = None  # The opt-outs that gave unwatermarked text.
    opt_outs_untested: list[str] = []
    opt_outs_closed: list[str] = []  # The opt-outs that were refused, or whose texts are still flagged.
    queries: int = 0
