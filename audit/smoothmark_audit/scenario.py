"""The settings of a study: a list of scenarios, each with the sources that it compares."""

import math
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from smoothmark_attacker.settings import AttackerVisibleSettings, EndpointSettings
from smoothmark_server.guard import GuardPolicy
from smoothmark_server.policy import ApiPolicy
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared import defaults
from smoothmark_shared.settings import Settings

BUILT_IN_PROMPTS = ("openings", "questions", "chat")
ALL_ATTACKS = "all"  # In `sources`, this expands to every installed attack that applies.
DEFAULT_SOURCES = ("calibrated", "paper", "watermarked", "unwatermarked", "reference")
MAX_TEXTS, MAX_REPEATS = 100_000, 1000
EVALUATION_FIELDS = (
    "evaluate", "sweep", "sweep_index", "attack_sweep", "attack_texts", "perplexity_only", "measure_meaning",
    "false_positive_rates", "edit_rates", "task", "answer_field", "task_match", "task_max_tokens",
)  # fmt: skip
FalsePositiveRate = Annotated[float, Field(gt=0, lt=0.25)]
# The only false-positive rate at which null texts can calibrate a threshold, as in `detect --calibrate`.
CALIBRATED_RATE = 0.01


def split_names(value: Any) -> Any:
    """Parse `a,b` as `["a", "b"]` and `none` as `[]`. A value of another type is left for validation."""
    items = [value] if isinstance(value, str) else value
    if not (isinstance(items, list | tuple) and all(isinstance(item, str) for item in items)):
        return value
    names = list(dict.fromkeys(name.strip() for item in items for name in item.split(",") if name.strip()))
    return [] if names == ["none"] else names


class Scenario(AttackerVisibleSettings, ApiPolicy, WatermarkSettings):
    """One `[[settings]]` block: an endpoint, a watermark, an attacker and the metrics to measure."""

    name: str = ""
    target: str | None = Field(
        defaults.TARGET, description="The target's weights. Optional with --url.", json_schema_extra={"flag": "model"}
    )
    tokenizer: str | None = Field(
        None, description="The endpoint's tokenizer. Default: the target's, or else the reference's."
    )
    oracle: str | None = None
    key: int | None = Field(
        None,
        repr=False,
        description="The watermark key. Default: a new one, or with --url SMOOTHMARK_KEY or the key file's.",
    )
    cache_mb: int = Field(1536, ge=1)  # The size of each model's KV cache.

    url: str | None = Field(None, description="Audit your own endpoint instead of starting one.")
    served_model: str | None = Field(None, description=EndpointSettings.model_fields["model"].description)
    dialect: str = Field("auto", description=EndpointSettings.model_fields["dialect"].description)
    guard_policy: GuardPolicy | None = Field(None, description="A policy's file: attack through a guard with it.")

    prompts: str = BUILT_IN_PROMPTS[0]
    prompt_field: str | None = Field(None, description="The field or column of --prompts. Default: prompt.")
    texts: int = Field(8, ge=1, le=MAX_TEXTS, description="The number of texts for each source.")
    max_texts: int | None = Field(
        None,
        ge=0,
        le=MAX_TEXTS,
        description="Add texts up to this count while a verdict is inconclusive. Without --texts, presets allow 32.",
    )
    max_queries: int | None = Field(None, ge=0, description="The query budget of each attack.")
    max_seeds: int = Field(
        AttackerVisibleSettings.model_fields["max_seeds"].default,
        ge=0,
        description="For key-search: seeds to try beyond published and short keys. Presets try none.",
    )
    max_tokens: int = Field(150, ge=1, description="The length of each text, in tokens.")
    ignore_eos: bool = True  # Unless it is set, it is false for a chat model or a running endpoint.
    key_repeats: int = Field(1, ge=1, le=MAX_REPEATS, description="Repeat the study under this many keys.")
    seed_repeats: int = Field(1, ge=1, le=MAX_REPEATS, description="Repeat the study this many times under each key.")

    sources: tuple[str, ...] = Field(
        DEFAULT_SOURCES, description=f"Attacks and controls, with commas between; {ALL_ATTACKS} is every attack."
    )
    edits: tuple[str, ...] | None = Field(
        None, description="Edits, with commas between, or none. Default: the quick ones, and rewrite for a URL or chat."
    )
    opt_outs: bool = True  # Whether to test the endpoint for opt-outs.
    # Which full-vocabulary logprobs are extracted through logit_bias. For the others, the audit's server returns them
    # in one query, and their cost is computed. For a stateful scheme, `inference` is the same as `none`.
    recover: Literal["none", "inference", "all"] = "inference"

    false_positive_rate: float | None = Field(
        None, gt=0, lt=0.25, description="For flagging a text. Default: that of detect, 1 in 31,600."
    )
    threshold_texts: int = Field(0, ge=0, le=MAX_TEXTS)
    human_texts: str | None = Field(None, description="A file of human texts, to count false positives on.")
    text_field: str | None = Field(None, description="The field or column of --human-texts. Default: text.")
    repeated_requests: int = Field(
        0, ge=0, le=MAX_REPEATS, description="Measure diversity over this many requests for one prompt. Presets send 6."
    )
    kl_positions: int = Field(64, ge=0)
    inference_prefixes: tuple[int, ...] = ()

    evaluate: bool = Field(False, description="Add the evaluation's curves and ranking to the report.")
    false_positive_rates: tuple[FalsePositiveRate, ...] = ()  # The rates of the detection curves.
    edit_rates: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field(
        (), description="The rates of every edit, with commas between. Default: each edit's own two."
    )
    task: str | None = Field(None, description="A file of prompts and expected answers, to measure accuracy on.")
    answer_field: str | None = Field(None, description="The field or column of --task's answers. Default: answer.")
    task_match: Literal["auto", "exact", "last-number"] = Field("auto", description="How --task is graded.")
    task_max_tokens: int = Field(256, ge=1, description="The maximum length of a completion of --task.")
    attack_texts: int | None = Field(None, ge=1)  # Caps each attack's first `texts`, and the control's excess z.
    attack_sweep: Literal["all", "first"] = "all"  # The values of a sweep at which the attacks run.
    perplexity_only: bool = False  # Whether to skip the other measures that need the target's weights.
    measure_meaning: bool = True  # Whether to measure the meaning that the quick edits keep.
    sweep: dict[str, str] = Field(default_factory=dict)  # This and `sweep_index` are set by `expand_sweeps`.
    sweep_index: int = 0

    _split_lists = field_validator("sources", "edits", mode="before")(split_names)

    @field_validator("edit_rates", "false_positive_rates", mode="before")
    @classmethod
    def _split_rates(cls, value: Any) -> Any:
        return [value] if isinstance(value, int | float) else split_names(value)

    @model_validator(mode="before")
    @classmethod
    def _imply_evaluation(cls, values: Any) -> Any:
        """Of several values of `false_positive_rate`, the first decides the verdicts, and each gets a curve."""
        if not isinstance(values, dict):
            return values
        if isinstance(rates := split_names(values.get("false_positive_rate")), list | tuple):
            values = values | {"false_positive_rate": next(iter(rates), None)}
            values |= {"false_positive_rates": rates} if len(rates) > 1 else {}
        is_implied = any(values.get(name) for name in ("false_positive_rates", "edit_rates", "task"))
        return {"evaluate": True} | values if is_implied else values

    @field_validator("guard_policy", mode="before")
    @classmethod
    def _read_policy(cls, value: Any) -> Any:
        return GuardPolicy.from_file(value) if isinstance(value, str | Path) else value

    @model_validator(mode="after")
    def _check_field_combinations(self) -> Self:
        if self.url and self.key_repeats > 1:
            raise ValueError("a running endpoint has one key, so key_repeats must be 1; use seed_repeats instead")
        if self.repeated_requests == 1:
            raise ValueError("repeated_requests must be 0, or at least 2 so that there are replies to compare")
        if self.threshold_texts and self.requested_rate != CALIBRATED_RATE:
            raise ValueError(
                f"threshold_texts sets a threshold for a false_positive_rate of {CALIBRATED_RATE}, "
                f"not {self.false_positive_rate}: set threshold_texts = 0"
            )
        return self

    @property
    def requested_rate(self) -> float | None:
        """The false-positive rate, or None for the default of `detect`."""
        return self.false_positive_rate or (CALIBRATED_RATE if self.threshold_texts else None)

    @property
    def look_count(self) -> int:
        """The number of interim analyses: the sample sizes that doubling passes from `texts` to `text_limit`."""
        return 1 + math.ceil(math.log2(self.text_limit / self.texts))

    @property
    def models(self) -> list[str]:
        reference = self.reference if self.has_reference else None
        return [name for name in (self.target, reference, self.tokenizer, self.oracle) if name]

    @property
    def text_limit(self) -> int:
        return max(self.texts, self.max_texts or 0)

    @property
    def title(self) -> str:
        return ", ".join(filter(None, dict.fromkeys((self.watermark, self.name))))

    def with_only_fields(self, fields: Collection[str]) -> "Scenario":
        """Return a copy in which every field outside `fields` has its default."""
        return Scenario.model_construct(**{name: value for name, value in self if name in fields})


class StudyOptions(Settings):
    title: str = "Watermark audit"
    watermarks: tuple[str, ...] = Field((), description="Try every setting under each of these, with commas between.")
    price: float = Field(10, ge=0, description="The price of a million queries.")
    prompt_price: float = Field(0, ge=0, description="The price of a million prompt tokens.")
    guard: bool = Field(False, description="Audit without the guard and with it, and look for a policy that works.")
    workers: int = Field(
        1, ge=1, exclude=True, description="The processes that run jobs on a CPU. Each loads its own models."
    )
    show_samples: bool = Field(
        False,
        description="Show texts and their green and red tokens even under your own key. Then do not share the report.",
    )

    _split_lists = field_validator("watermarks", mode="before")(split_names)


class Study(StudyOptions):
    settings: tuple[Scenario, ...]
