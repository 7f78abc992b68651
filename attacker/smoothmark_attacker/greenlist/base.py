"""The interface of green-list estimators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.logit_extraction import TopLogprobs
from smoothmark_attacker.probing.result import ProbeResult
from smoothmark_attacker.state import Stateful

TokenLogprobs = tuple[np.ndarray, np.ndarray]  # Token ids, and their logprobs under the target.


@dataclass
class DecodingStep:
    """One position of a sequence that is sampled from the target."""

    top_logprobs: TopLogprobs
    reference_logprobs: np.ndarray  # [vocabulary]
    features: tuple[np.ndarray, ...] = ()  # What the estimator has measured for the top-K tokens.
    is_watermarked: bool = True  # False if an entropy gate exempts this position.

    @property
    def prefix(self) -> TokenIds:
        return self.top_logprobs.look.prefix

    def get_logit_bias(self, token_ids: np.ndarray) -> np.ndarray:
        """Return the `logit_bias` that the request applied to each of `token_ids`."""
        return np.array([self.top_logprobs.look.bias.get(token_id, 0.0) for token_id in token_ids.tolist()])


class CandidateSet(NamedTuple):
    """One position of a sequence that is sampled from the reference model."""

    prefix: list[int]
    token_ids: np.ndarray  # In descending order of probability.
    probabilities: np.ndarray


class GreenlistEstimator(Stateful):
    """Estimates P(token is green) after a prefix.

    `estimate_green_probability` sends no queries. The three batched methods default to it, and a subclass overrides
    them to query the endpoint first. This class looks tokens up in `default_green_probability`, which starts at 0, so
    on its own it represents an endpoint with no green list.
    """

    name = "no green list to undo"  # Reported as `route` in summary.json.
    uses_logits = True  # False if the estimates come from a key.
    top_k = 0  # The number of top logprobs to request at each position; 0 means the endpoint's limit.
    tail_batch_size = 1  # Tail tokens sampled per round. More than 1 pays off if estimating them costs queries.
    queries_per_token = 1.5  # An approximation for removal, used to fit a batch of texts to the query budget.

    def __init__(self, attack: Attack, probe_result: ProbeResult) -> None:
        self.attack, self.probe_result = attack, probe_result
        self.delta, self.gamma = probe_result.delta or 0.0, probe_result.gamma or 0.5
        self.context_width = probe_result.context_width or 0
        self.is_learning = True
        # If true, a token can be green and still be too unlikely to receive δ.
        self.top_candidates_only = bool(probe_result.head_only)
        self.scores: np.ndarray | None = None  # [vocabulary], for a fixed list: positive if green, 0 if unknown.
        # [vocabulary] each: P(green) at a typical position, and whether that value holds at every position.
        self.default_green_probability = np.zeros(attack.vocabulary.size, np.float32)
        self.is_estimated = np.zeros(attack.vocabulary.size, bool)

    def prepare(self, planned_tokens: int, query_budget: float) -> None:
        """Send the queries that precede generation. `query_budget` covers these and all later queries."""

    def get_default_green_probability(self, prefix: TokenIds) -> np.ndarray:
        """Return a cheap [vocabulary] approximation of P(green) after `prefix`."""
        return self.default_green_probability

    def estimate_green_probability(self, prefix: TokenIds, token_ids: np.ndarray) -> np.ndarray:
        """Return P(green) for each of `token_ids` after `prefix`, from what is already known."""
        return self.default_green_probability[token_ids]

    def estimate_top_tokens(self, steps: Sequence[DecodingStep]) -> list[np.ndarray]:
        """Return, for each step, P(green) of its top-K tokens."""
        return [self.estimate_green_probability(step.prefix, step.top_logprobs.tokens) for step in steps]

    def estimate_tail_tokens(self, steps: Sequence[DecodingStep], samples: Sequence[TokenLogprobs]) -> list[np.ndarray]:
        """Return, for each step, P(green) of the tokens in `samples`, which lie outside its top K."""
        return [
            self.estimate_green_probability(step.prefix, token_ids)
            for step, (token_ids, _) in zip(steps, samples, strict=True)
        ]

    def estimate_candidates(
        self, candidate_sets: Sequence[CandidateSet], generators: Sequence[np.random.Generator]
    ) -> list[np.ndarray]:
        """Return, for each candidate set, P(green) of its tokens. `generators` holds one generator per set."""
        return [self.estimate_green_probability(prefix, token_ids) for prefix, token_ids, _ in candidate_sets]

    def set_debias_strength(self, strength: float) -> None:
        """Receive the multiple of δ that the sampler subtracts."""

    def is_estimate_current(self) -> bool:
        """Return False if the estimator's own check shows that the endpoint's key has changed."""
        return True
