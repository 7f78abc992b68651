"""The capabilities of an endpoint, and the logit extraction costs that follow from them."""

import math
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from smoothmark_shared import defaults
from smoothmark_shared.wire import ALL_LOGPROBS

# Pagination bans every token that was already returned, and the largest requested depth is 77 tokens.
MIN_PAGINATION_BIAS_ENTRIES = 80
MAX_NOISE_FOR_LOGIT_STEP = 1e-4  # Noise above this standard deviation moves logprobs off the half-precision grid.
SEARCH_QUERIES_PER_LOGIT = 5.0  # An upper estimate, for query budgets.


class LogitAccess(StrEnum):
    """The cheapest method to extract a chosen token's logit, ordered from most to least access."""

    FULL_LOGPROBS = "the whole vocabulary's logprobs"
    CHOSEN_LOGPROBS = "the logprobs of tokens that a request lists"
    BIASED_TOP_K = "top logprobs that show logit_bias"
    FORCED_TOKEN = "logprobs that ignore logit_bias, read one forced token at a time"
    TOP_K = "top logprobs, with no usable logit_bias"
    BIAS_SEARCH = "logit_bias without logprobs, searched until a token wins"
    TEXT_ONLY = "no logprobs and no logit_bias"


@dataclass(frozen=True)
class EndpointCapabilities:
    """The result of capability discovery. The field names are part of the JSON output of `probe`."""

    max_logprobs: int  # -1 means the full vocabulary, and 0 means no logprobs.
    packed: bool  # Whether full-vocabulary logprobs are available as base64.
    max_logit_bias: int
    bias_works: bool
    bias_shows: bool  # Whether logprobs include logit_bias.
    noise: float  # The standard deviation of a logprob between repeated requests.
    rounding: float  # The decimal step to which logprobs are rounded.
    continues: bool  # Whether the endpoint continues a partial completion.
    logit_step: float = 0.0  # The half-precision step of a high-probability token's logit.
    chosen_logprobs: int = 0  # The maximum length of `logprob_token_ids`.
    # Whether temperature 0 is accepted. It is tested only if the bias search needs it.
    greedy: bool | None = None
    min_reply_tokens: int = 1  # The smallest accepted max_tokens.
    dialect: str = "other"

    def to_json(self) -> dict[str, Any]:
        """Return the fields as a dictionary, with None for each value that could not be measured."""
        unmeasured = dict.fromkeys(() if self.max_logprobs else ("noise", "rounding", "logit_step"))
        return (
            asdict(self)
            | unmeasured
            | ({"logit_step": None} if self.noise > MAX_NOISE_FOR_LOGIT_STEP or self.rounding else {})
        )

    @property
    def logprob_std(self) -> float:
        """The standard deviation of a logprob's error. Rounding error is uniform over its step."""
        return math.hypot(self.noise, self.rounding / 12**0.5, self.logit_step / 12**0.5)

    @property
    def access(self) -> LogitAccess:
        if self.max_logprobs == ALL_LOGPROBS:
            return LogitAccess.FULL_LOGPROBS
        if self.chosen_logprobs:
            return LogitAccess.CHOSEN_LOGPROBS
        if self.bias_shows and self.group_size >= 1:
            return LogitAccess.BIASED_TOP_K
        if self.max_logprobs:
            return LogitAccess.FORCED_TOKEN if self.bias_works and not self.bias_shows else LogitAccess.TOP_K
        return LogitAccess.BIAS_SEARCH if self.bias_works and self.greedy is not False else LogitAccess.TEXT_ONLY

    @property
    def group_size(self) -> int:
        """The number of logits that one query extracts, excluding the anchor token."""
        return (self.chosen_logprobs or min(self.max_logprobs, self.max_logit_bias)) - 1

    @property
    def top_k(self) -> int:
        """The number of top logprobs per request, capped at the default of 20 to keep responses small."""
        is_unlimited = self.access is LogitAccess.FULL_LOGPROBS
        return defaults.MAX_LOGPROBS if is_unlimited else min(self.max_logprobs, defaults.MAX_LOGPROBS)

    @property
    def can_paginate(self) -> bool:
        """Whether logprobs beyond the first `top_k` are available."""
        can_ban = self.bias_shows and self.top_k > 1 and self.max_logit_bias >= MIN_PAGINATION_BIAS_ENTRIES
        return can_ban or self.access is LogitAccess.FULL_LOGPROBS

    @property
    def queries_per_logit(self) -> float:
        if self.access in (LogitAccess.CHOSEN_LOGPROBS, LogitAccess.BIASED_TOP_K):
            return 1 / self.group_size
        costs = {
            LogitAccess.FULL_LOGPROBS: 0.0,
            LogitAccess.FORCED_TOKEN: 1.0,
            LogitAccess.BIAS_SEARCH: SEARCH_QUERIES_PER_LOGIT,
        }
        return costs.get(self.access, math.inf)

    @property
    def can_extract_logits(self) -> bool:
        """Whether the logit of a token outside the top K can be extracted."""
        return self.queries_per_logit < math.inf

    @property
    def can_extract_groups(self) -> bool:
        return self.queries_per_logit < 1
