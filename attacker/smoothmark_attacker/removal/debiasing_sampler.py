"""Samples from the target's distribution with δ subtracted from the logits of green tokens.

The top-K tokens are reweighted exactly. Tail tokens are sampled from the endpoint, and a green one is accepted with
probability e^−δ, so no probability is taken from the reference model.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import softmax

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.estimation.root_finding import GridRootFinder
from smoothmark_attacker.estimation.tail_distribution import (
    estimate_min_biased_logprob,
    estimate_tail_distribution,
    with_estimated_tail,
)
from smoothmark_attacker.greenlist.base import DecodingStep, GreenlistEstimator, TokenLogprobs
from smoothmark_attacker.logit_extraction import TopLogprobsRequest
from smoothmark_attacker.removal.entropy_gate import is_position_watermarked
from smoothmark_attacker.removal.rejection_sampling import RejectionSampler, compute_acceptance_probability
from smoothmark_attacker.temperature import get_inverse_temperature, scale_probabilities
from smoothmark_shared.models.sampling import compute_top_p_cutoff, create_rng

STRENGTH_GRID = np.linspace(1, 2, 11)  # The multiples of δ that may be subtracted.
SIMULATED_LIST_COUNT = 64  # Green lists sampled per position. The Monte Carlo error averages out over a text.
MAX_ROUNDS = 40  # A top-K token is used after this many rounds, which happens only if almost all proposals fail.
MAX_LOGPROB_STD = 0.02  # With more noise, 1 minus the top-K mass is a poor estimate of the tail mass.
# The request's logit_bias cancels slightly less than δ, so that the remainder is never negative. Rounding toward 0
# would ensure that too, but its result would depend on the last digit of δ whenever δ is close to a round number.
BIAS_MARGIN = 0.01
SEED_RANGE = 2**30  # Seeds stay below 2^31 after the client adds its offsets.


class DebiasingSampler:
    def __init__(self, attack: Attack, estimator: GreenlistEstimator) -> None:
        self._attack, self._estimator, self._entropy_gate = attack, estimator, estimator.probe_result.entropy_gate
        self.strength_solver = GridRootFinder(STRENGTH_GRID, 1.0)

    @property
    def effective_delta(self) -> float:
        """The amount subtracted from the logit of a token with P(green) = 1."""
        return self._estimator.delta * self.strength_solver.root

    def sample_next_tokens(
        self, prefixes: Sequence[TokenIds], generators: Sequence[np.random.Generator], temperatures: Sequence[float]
    ) -> list[int]:
        """Return one token id per prefix, using the corresponding generator for all of its randomness."""
        steps = self._request_steps(prefixes, [int(generator.integers(SEED_RANGE)) for generator in generators])
        green_probabilities = self._estimate_top_tokens(steps)
        samplers = list(map(self._create_sampler, steps, green_probabilities, generators, temperatures))
        for _ in range(MAX_ROUNDS):
            if pending_samplers := [sampler for sampler in samplers if sampler.token_id is None]:
                self._run_round(pending_samplers)
        for sampler, green_probability in zip(samplers, green_probabilities, strict=True):
            if sampler.token_id is None:
                sampler.sample_from_top_tokens()
            self._update_strength(sampler.step, green_probability)
        return [sampler.token_id for sampler in samplers if sampler.token_id is not None]

    def compute_effective_logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        """Return [prefix, vocabulary] logits, with every token debiased as it would be if it were sampled.

        This needs an extractor of full-vocabulary logprobs, and stops the estimator's learning.
        """
        self._estimator.is_learning = False
        steps, logits = (
            self._request_steps(prefixes, [0] * len(prefixes)),
            self._attack.reader.get_full_logprobs(prefixes),
        )
        for row, step, green_probability in zip(logits, steps, self._estimate_top_tokens(steps), strict=True):
            row -= torch.from_numpy(row).logsumexp(0).item()
            tail_ids = np.delete(np.arange(len(row)), step.top_logprobs.tokens)
            row[tail_ids] -= self.effective_delta * self._estimate_tail_tokens([step], [(tail_ids, row[tail_ids])])[0]
            row[step.top_logprobs.tokens] -= self.effective_delta * green_probability
        return logits

    def _request_steps(self, prefixes: Sequence[TokenIds], seeds: list[int]) -> list[DecodingStep]:
        reference_logprobs = self._attack.reference.logprobs(prefixes)
        requests = list(
            map(TopLogprobsRequest, prefixes, map(self._build_logit_bias, prefixes, reference_logprobs), seeds)
        )
        top_logprobs = self._attack.reader.look(requests, self._estimator.top_k)
        if self._attack.allowances.logprob_std > MAX_LOGPROB_STD:
            top_logprobs = list(map(with_estimated_tail, top_logprobs, reference_logprobs))
        return list(map(DecodingStep, top_logprobs, reference_logprobs))

    def _build_logit_bias(self, prefix: TokenIds, reference_logprobs: np.ndarray) -> dict[int, float]:
        """Return a `logit_bias` that cancels δ for likely green tokens, so that fewer samples are rejected."""
        # If δ is not applied at every position or to every green token, only the response shows what to cancel.
        if self._entropy_gate is not None or self._estimator.top_candidates_only:
            return {}
        green_probability = self._estimator.get_default_green_probability(prefix)
        green_ids = np.flatnonzero(self._estimator.is_estimated & (green_probability > 0.5))
        if not (entry_count := min(self._attack.reader.max_bias_entries, len(green_ids))):
            return {}
        biased_ids = np.sort(green_ids[np.argpartition(reference_logprobs[green_ids], -entry_count)[-entry_count:]])
        biases = np.round(BIAS_MARGIN - self.effective_delta * green_probability[biased_ids].astype(np.float64), 2)
        return dict(zip(biased_ids.tolist(), biases.tolist(), strict=True))

    def _estimate_top_tokens(self, steps: Sequence[DecodingStep]) -> list[np.ndarray]:
        """Return the probability that each top-K token received δ, and set each step's `is_watermarked`."""
        estimator, estimates = self._estimator, self._estimator.estimate_top_tokens(steps)
        estimator.set_debias_strength(self.strength_solver.root)
        if self._entropy_gate is not None:
            for step, green_probability in zip(steps, estimates, strict=True):
                step.is_watermarked = is_position_watermarked(
                    step, green_probability, estimator.delta, estimator.gamma, self._entropy_gate
                )
        return [estimate * step.is_watermarked for step, estimate in zip(steps, estimates, strict=True)]

    def _estimate_tail_tokens(
        self, steps: Sequence[DecodingStep], samples: Sequence[TokenLogprobs]
    ) -> list[np.ndarray]:
        """Return the probability that each sampled token received δ. Tokens too unlikely for δ are not estimated."""
        estimator = self._estimator
        if not estimator.top_candidates_only:
            estimates = estimator.estimate_tail_tokens(steps, samples)
            return [estimate * step.is_watermarked for step, estimate in zip(steps, estimates, strict=True)]
        masks = [
            logprobs > estimate_min_biased_logprob(step.top_logprobs, estimator.delta, estimator.gamma)
            for step, (_, logprobs) in zip(steps, samples, strict=True)
        ]
        eligible = [
            (token_ids[mask], logprobs[mask]) for (token_ids, logprobs), mask in zip(samples, masks, strict=True)
        ]
        results = [np.zeros(len(mask)) for mask in masks]
        for result, mask, estimate in zip(results, masks, estimator.estimate_tail_tokens(steps, eligible), strict=True):
            result[mask] = estimate
        return results

    def _create_sampler(
        self, step: DecodingStep, green_probability: np.ndarray, generator: np.random.Generator, temperature: float
    ) -> RejectionSampler:
        top, probabilities = step.top_logprobs, np.exp(step.top_logprobs.logprobs)
        weights = probabilities * compute_acceptance_probability(
            step, top.tokens, green_probability, self.effective_delta
        )
        cutoff = min(self._compute_nucleus_cutoff(step, weights, temperature), weights.max())
        weights[weights < cutoff] = 0
        sampler = RejectionSampler(step, generator, weights, cutoff, top.tail_mass * (probabilities.min() >= cutoff))
        if temperature == 1:
            sampler.propose_response_sample()
        else:
            sampler.apply_temperature(get_inverse_temperature(temperature))
        return sampler

    def _compute_nucleus_cutoff(self, step: DecodingStep, top_weights: np.ndarray, temperature: float) -> float:
        """Return the smallest debiased weight in the top-p nucleus. Only this depends on an estimate of the tail."""
        if self._attack.settings.top_p == 1:
            return 0.0
        top, is_tail_biased = step.top_logprobs, step.is_watermarked and not self._estimator.top_candidates_only
        green_probability = self._estimator.get_default_green_probability(step.prefix)
        biases = np.float32(self.effective_delta * is_tail_biased) * green_probability
        biases[list(top.look.bias)] += list(top.look.bias.values())
        weights = estimate_tail_distribution(top, np.exp(step.reference_logprobs + biases)) * np.exp(-biases)
        weights[top.tokens] = top_weights
        scaled_weights = scale_probabilities(weights, temperature)
        scaled_cutoff = float(compute_top_p_cutoff(torch.from_numpy(scaled_weights)[None], self._attack.settings.top_p))
        cutoff = float(weights[scaled_weights >= scaled_cutoff].min())
        return cutoff * (1 - 1e-6)  # The token at the cutoff must stay in the nucleus despite rounding to float32.

    def _run_round(self, samplers: list[RejectionSampler]) -> None:
        """Choose between the top K and the tail, request the tail samples that this calls for, and test them."""
        batch_size = self._estimator.tail_batch_size
        # A proposal that came with the response is tested before more are requested, unless testing costs queries.
        tail_counts = [
            None if batch_size == 1 and sampler.proposals else sampler.sample_tail_count(batch_size)
            for sampler in samplers
        ]
        requesters = [(sampler, count) for sampler, count in zip(samplers, tail_counts, strict=True) if count]
        requests = [
            (sampler.step.top_logprobs, count, int(sampler.generator.integers(SEED_RANGE)))
            for sampler, count in requesters
        ]
        for (sampler, _), samples in zip(requesters, self._attack.reader.sample_tail_tokens(requests), strict=True):
            sampler.proposals += samples
        self._test_proposals(samplers)
        for sampler, count in zip(samplers, tail_counts, strict=True):
            if sampler.token_id is None and count is not None and count < batch_size:
                sampler.sample_from_top_tokens()

    def _test_proposals(self, samplers: list[RejectionSampler]) -> None:
        batch = [(sampler, samples) for sampler in samplers if len((samples := sampler.pop_feasible_proposals())[0])]
        if batch:
            estimates = self._estimate_tail_tokens(
                [sampler.step for sampler, _ in batch], [samples for _, samples in batch]
            )
            for (sampler, samples), green_probability in zip(batch, estimates, strict=True):
                sampler.accept_proposal(*samples, green_probability, self.effective_delta)

    def _update_strength(self, step: DecodingStep, green_probability: np.ndarray) -> None:
        """Uncertain estimates leave part of δ in place, so solve for the strength that leaves no excess green mass."""
        logprobs, delta = (
            step.top_logprobs.logprobs - step.get_logit_bias(step.top_logprobs.tokens),
            self._estimator.delta,
        )
        uniform_samples = create_rng(len(step.prefix)).random((SIMULATED_LIST_COUNT, len(green_probability)))
        is_green = uniform_samples < green_probability  # [list, token]
        unwatermarked_mass = (softmax(logprobs - delta * is_green, 1) * is_green).sum(1).mean()
        debiased_masses = softmax(logprobs - delta * STRENGTH_GRID[:, None] * green_probability, 1) @ green_probability
        self.strength_solver.add_residuals(debiased_masses - unwatermarked_mass)
