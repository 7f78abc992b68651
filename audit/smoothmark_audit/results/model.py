"""The top-level models of results.json."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from smoothmark_audit.results.evaluation import EvaluationResult
from smoothmark_audit.results.metrics import (
    AttackVerdict,
    EditResult,
    EndpointResult,
    GoalName,
    HumanResult,
    InferenceResult,
    LengthResult,
    Outcome,
    Quality,
    RepeatedRequestsResult,
    ResultModel,
    SourceResult,
    ThresholdResult,
)

Standing = Literal["good", "bad", "inconclusive", "not tested"]
Topic = Literal["detection", "accusation", "editing", "removal", "forgery", "advice"]


class SkippedAttack(ResultModel):
    """An attack that is installed, and was not run."""

    name: str
    goal: GoalName
    why: str


class ScenarioResult(ResultModel):
    name: str
    watermark: str
    delta: float | None  # None for a running endpoint, whose δ is not known
    offset: float | None
    threshold: ThresholdResult
    inference: InferenceResult | None = None

    context_width: int | None = None
    weaknesses: list[str] | None = None
    key_assessed: bool | None = None  # Whether `weaknesses` covers the key that the scheme really uses.
    not_measured: list[str] = Field(default_factory=list)  # The measures that the scheme's interface cannot give.
    look_count: int | None = None  # The intervals hold jointly over this many sample sizes.
    guard: str | None = None  # The policy of the guard in front of the endpoint, as TOML.
    defence: dict[str, Any] = Field(default_factory=dict)  # The non-default settings of the audit's own server.
    for_comparison: bool = False  # Added by `--guard`, next to the requested scenario.
    endpoint: EndpointResult = EndpointResult()
    control: SourceResult | None = None  # The endpoint's unmodified texts.
    lengths: list[LengthResult] = Field(default_factory=list)
    human: HumanResult | None = None
    edits: list[EditResult] = Field(default_factory=list)
    diversity: RepeatedRequestsResult | None = None
    evaluation: EvaluationResult | None = None
    not_run: list[SkippedAttack] = Field(default_factory=list)

    removal: AttackVerdict | None = None  # By any means, including edits.
    api_removal: AttackVerdict | None = None  # By the attacks through the API, which a policy can stop.
    forgery: AttackVerdict | None = None

    @property
    def title(self) -> str:
        return ", ".join(filter(None, dict.fromkeys((self.watermark, self.name))))


class Answer(ResultModel):
    topic: Topic
    question: str
    standing: Standing
    outcome: str  # A label of one or two words.
    sentence: str


class Advice(ResultModel):
    title: str
    why: str
    how: str  # The steps for the operator's server.


class BestAttack(ResultModel):
    name: str
    ppr_two_sided: float | None
    excess_z: float | None
    target_share: float | None
    queries: int
    queries_computed: bool = False
    cost: float
    texts: int


class MatrixEntry(ResultModel):
    setting: str
    watermark: str
    removed: bool
    outcome: Outcome
    quality: Quality | None = None
    forgery: Outcome
    held_by: str | None  # What prevented removal, if that is known.
    best: BestAttack | None


class DefenseMatrix(ResultModel):
    watermarks: list[str]
    settings: list[str]
    cells: list[MatrixEntry]
    least_restrictive: dict[str, str | None]  # Per watermark, the first setting under which the attacks ran and failed.


class GuardAdvice(ResultModel):
    policy: str  # TOML
    sentence: str
    command: str | None = None


class Results(ResultModel):
    title: str
    verdict: str = ""
    answers: list[Answer] = Field(default_factory=list)
    advice: list[Advice] = Field(default_factory=list)
    guard: GuardAdvice | None = None
    settings: list[ScenarioResult]
    sources: list[SourceResult]
    defences: DefenseMatrix | None = None
    # The origin of the key: derived for the study, provided for it, or a running endpoint's.
    key_origin: Literal["study", "given", "endpoint"] = "given"
    finished_at: datetime | None = None
    cells_run: int | None = None
    cells_reused: int | None = None
    configuration: dict[str, Any]
    versions: dict[str, str]
    revisions: dict[str, str | None]

    def get_scenario_sources(self, scenario: int, goal: GoalName | None = None) -> list[SourceResult]:
        return [source for source in self.sources if source.setting == scenario and goal in (None, source.goal)]

    def get_answer(self, topic: Topic) -> Answer:
        return next(answer for answer in self.answers if answer.topic == topic)
