"""The requests of the text-only tests, within a query budget, including the substitution test on samples.

A single under-trained token perturbs a model. One is therefore inserted between all earlier words too, so that the
model learns in context to ignore them.
"""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
import torch

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest, TokenIds
from smoothmark_attacker.errors import RequestRefused
from smoothmark_attacker.estimation.token_sampling import sample_seed
from smoothmark_attacker.probing.undertrained_tokens import Substitution, UndertrainedTokens
from smoothmark_shared.models.sampling import create_rng

RANDOM_PREFIX_COUNT = 96  # This is more than the budget allows the probe to use.
VARIANT_COUNT = 6  # The number of prefixes in one round. The next input token is the separator.
# A low temperature makes samples collide, and multiplies δ if the watermark is applied before it.
TEMPERATURES: tuple[float, ...] = (1.0, 0.8, 0.65, 0.5, 0.4)
MAX_COLLISION_RATIO = 2.5  # Relative to the target collision rate. Above this, the distribution is too concentrated.
MAX_REFERENCE_EFFECT = 0.01  # The effect size that substitutions may have on the unwatermarked reference.
MIN_PILOTED_SAMPLES = 64  # A round of this many samples is preceded by a small pilot sample.
MIN_PILOT_COLLISION_RATE, MAX_PILOT_COLLISION_RATE = 0.02, 0.25  # A round is most informative between these.
PASSAGE_COUNT, MAX_PASSAGE_ATTEMPTS, PASSAGE_LENGTH = 256, 40, 11


class ProbeBudgetExhausted(Exception):
    """The text-only tests have reached their query limit, so the probe reports what it has measured."""


class NoEquivalentTokens(Exception):
    """No under-trained tokens can be sent that the reference treats as equivalent."""


class BudgetedProbeClient:
    """Counts its own queries: the request log omits replayed responses, so with it a resumed probe would diverge."""

    def __init__(self, attack: Attack, max_queries: int) -> None:
        self.attack, self.remaining_queries, reference = attack, max_queries, attack.reference
        self._generator, self._temperatures = create_rng(attack.settings.seed, 21), TEMPERATURES
        self._random_words = iter(reference.sample_word_prefixes(RANDOM_PREFIX_COUNT))
        self._passages = cycle(reference.get_natural_prefixes(PASSAGE_COUNT))
        self._undertrained = UndertrainedTokens(attack, adjacent_token=reference.sample_word_prefixes(1)[0][0])

    def sample_random_words(self) -> list[int]:
        """Return a sequence of random words that this client has not returned before."""
        if (words := next(self._random_words, None)) is None:
            raise ProbeBudgetExhausted
        return words

    def build_prefix(self, tokens: TokenIds) -> list[int]:
        return self.attack.retokenize(self.attack.build_prompt_ids(tokens))

    def request_completions(
        self, prefixes: Sequence[TokenIds], max_tokens: int, temperature: float = 1, top_p: float = 1
    ) -> list[list[int]]:
        query_count = len(prefixes) * max(max_tokens, self.attack.endpoint.min_reply_tokens)
        if query_count > self.remaining_queries:
            raise ProbeBudgetExhausted
        request = CompletionRequest(
            prefixes, seed=sample_seed(self._generator), max_tokens=max_tokens, temperature=temperature, top_p=top_p
        )
        completions = self.attack.endpoint.request_completions(request)
        self.remaining_queries -= query_count  # A refused request raises above, and is not counted.
        return [completion.token_ids for completion in completions]

    def sample_first_tokens(self, prefixes: Sequence[TokenIds], count: int, temperature: float = 1) -> np.ndarray:
        """Return [prefix, count] first tokens, with -1 for an empty completion."""
        completions = self.request_completions([prefix for prefix in prefixes for _ in range(count)], 1, temperature)
        return np.reshape([token_ids[0] if token_ids else -1 for token_ids in completions], (len(prefixes), count))

    def sample_variants(self, substitutions: list[Substitution], count: int, collision_rate: float) -> np.ndarray:
        """Return [substitution, count] first tokens after a new passage, at about the target `collision_rate`."""
        separator, suffix_length = self._undertrained.input_ids[VARIANT_COUNT:][:1], max(substitutions[0]) + 1
        for _ in range(MAX_PASSAGE_ATTEMPTS if separator else 0):
            words = next(self._passages)[-PASSAGE_LENGTH:]
            variants = [
                self._undertrained.apply_substitution(words, substitution, separator) for substitution in substitutions
            ]
            prefixes = list(map(self.build_prefix, variants))
            is_intact = [ids[-suffix_length:] for ids in prefixes] == [ids[-suffix_length:] for ids in variants]
            if is_intact and (temperature := self._select_temperature(prefixes, collision_rate)):
                try:
                    if len(prefixes) * count < MIN_PILOTED_SAMPLES or self._passes_pilot(prefixes, temperature):
                        return self.sample_first_tokens(prefixes, count, temperature)
                except RequestRefused:  # The endpoint may enforce a minimum temperature.
                    if temperature == 1:
                        raise
                    self._temperatures = TEMPERATURES[: TEMPERATURES.index(temperature)]
        raise NoEquivalentTokens

    def _passes_pilot(self, prefixes: list[list[int]], temperature: float) -> bool:
        """Check the target's collision rate, since its entropy can be far from the reference's."""
        _, between_rate = compute_mean_collisions(self.sample_first_tokens(prefixes[:VARIANT_COUNT], 2, temperature))
        return MIN_PILOT_COLLISION_RATE < between_rate < MAX_PILOT_COLLISION_RATE

    def _select_temperature(self, prefixes: list[list[int]], target_rate: float) -> float | None:
        """Return the highest temperature that reaches `target_rate`, or None if `prefixes` are unsuitable."""
        logits = torch.from_numpy(self.attack.reference.logprobs(prefixes))
        for temperature in self._temperatures:
            probabilities = (logits / temperature).softmax(-1)
            if (rate := float(probabilities.mean(0).square().sum())) >= target_rate:
                break
        effect_size = float(probabilities.var(0).sum()) / (rate * (1 - rate) + 1e-9)
        return temperature if effect_size < MAX_REFERENCE_EFFECT and rate < MAX_COLLISION_RATIO * target_rate else None


def compute_collision_rates(samples: np.ndarray) -> np.ndarray:
    """Return the [row, row] fraction of pairs of distinct `samples`, one from each row, that are the same token."""
    count, diagonal = samples.shape[1], np.eye(len(samples))
    collision_counts = (samples[:, None, :, None] == samples[None, :, None, :]).sum((2, 3))
    return (collision_counts - count * diagonal) / (count * (count - diagonal))


def compute_mean_collisions(samples: np.ndarray) -> tuple[float, float]:
    """Return the mean collision rates within the rows of `samples`, and between them."""
    rates, diagonal = compute_collision_rates(samples), np.eye(len(samples), dtype=bool)
    return float(rates[diagonal].mean()), float(rates[~diagonal].mean())
