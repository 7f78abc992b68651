"""A cached distribution with a request's logit bias applied, computed without a pass over the vocabulary.

A bias changes only the biased logits and the normalizer, so each top token is either biased or among the cached top
ids. The loops are compiled on import, because on such short arrays numpy's call overhead would dominate.
"""

import math
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from smoothmark_server.watermarks.sparse_steering import SparseSteering
from smoothmark_shared.jit import njit_cached
from smoothmark_shared.models.sampling import BLOCK_SIZE, draw_sampling_noise

CACHED_TOP_K = 384  # Covers the default 20 logprobs even when 300 negative biases remove top tokens.
MIN_SUBTRACTED_MASS = 1e-9  # Below this, float64 subtraction leaves fewer significant digits than float32 has.


class CachedDistribution(NamedTuple):
    logits: np.ndarray  # [vocabulary], float32
    log_normalizer: float  # Needs float64, because the unbiased tokens' mass is computed by subtraction.
    top_ids: np.ndarray  # In descending order of logit.
    block_masses: np.ndarray  # The probability of each block of `sample_tokens`, in float64.


def summarize_logits(logits: Tensor) -> list[CachedDistribution]:
    """Copy each row of `logits` [batch, vocabulary] to the host, with its log normalizer and top token ids."""
    batch_top_ids = logits.topk(min(CACHED_TOP_K, logits.shape[1])).indices.cpu().numpy()
    distributions = []
    max_logits = logits.amax(-1).tolist()
    # On a CPU, one row's float64 copy fits the cache.
    batches = [logits] if logits.is_cuda else logits.cpu().split(1)
    batch_block_weights = np.concatenate(list(map(_compute_block_weights, batches)))
    for row, top_ids, max_logit, block_weights in zip(
        logits.cpu().numpy(), batch_top_ids, max_logits, batch_block_weights, strict=True
    ):
        total_weight = block_weights.sum()
        log_normalizer = max_logit + float(np.log(total_weight))
        # Half precision produces many ties. Order them by token id, as the sampler's argmax does.
        order = np.lexsort((top_ids, -row[top_ids]))
        distributions.append(
            CachedDistribution(row.copy(), log_normalizer, top_ids[order], block_weights / total_weight)
        )
    return distributions


def _compute_block_weights(logits: Tensor) -> np.ndarray:
    """Return the sum of exp(logit - the row's maximum) over each block, [batch, block_count]."""
    weights = logits.double().sub_(logits.amax(-1, keepdim=True)).exp_()
    return F.pad(weights, (0, -logits.shape[1] % BLOCK_SIZE)).unflatten(1, (-1, BLOCK_SIZE)).sum(-1).cpu().numpy()


class SteeredCandidates(NamedTuple):
    """The result of a `SparseSteering`."""

    token_ids: np.ndarray
    probabilities: np.ndarray
    retains_other_tokens: bool

    def find_argmax(self) -> int:
        return int(self.token_ids[self.probabilities == self.probabilities.max()].min())


class BiasedDistribution:
    def __init__(self, unbiased: CachedDistribution, bias_ids: np.ndarray, bias_values: np.ndarray) -> None:
        self._unbiased = unbiased
        self._logits, self._top_ids, self._bias_ids = unbiased.logits, unbiased.top_ids, bias_ids
        self._log_normalizer, self._biased_logprobs = _apply_bias(
            unbiased.logits, unbiased.log_normalizer, bias_ids, bias_values
        )

    def get_top_logprobs(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return token ids and logprobs. The cached top ids must include `count` unbiased ids, or all token ids."""
        return _merge_top_logprobs(
            self._logits, self._log_normalizer, self._top_ids, self._bias_ids, self._biased_logprobs, count
        )

    def get_logprob(self, token_id: int) -> float:
        if token_id in (bias_ids := self._bias_ids.tolist()):
            return self._biased_logprobs[bias_ids.index(token_id)]
        return float(self._logits[token_id]) - self._log_normalizer

    def get_full_logprobs(self) -> np.ndarray:
        logprobs = self._logits.astype(np.float64) - self._log_normalizer
        logprobs[self._bias_ids] = self._biased_logprobs
        return logprobs

    def sample_token(self, rng: np.random.Generator) -> int:
        """Sample among the biased tokens first, and among the others if none is selected."""
        if (index := _invert_cdf(self._biased_logprobs, rng.random())) < len(self._bias_ids):
            return int(self._bias_ids[index])
        return self.sample_steered_token(SteeredCandidates(self._bias_ids, np.zeros(len(self._bias_ids)), True), rng)

    def apply_steering(self, steering: SparseSteering) -> SteeredCandidates | None:
        """Return the watermarked probabilities, or None if they need a pass over the vocabulary."""
        token_ids, probabilities = _gather_candidates(
            self._logits,
            self._log_normalizer,
            self._bias_ids,
            self._biased_logprobs,
            steering.ranked_ids,
            steering.candidate_count,
            steering.min_probability,
        )
        steered = steering.steer_candidates(token_ids, probabilities)
        return None if steered is None else SteeredCandidates(token_ids, steered, steering.retains_other_tokens)

    def sample_steered_token(self, candidates: SteeredCandidates, rng: np.random.Generator) -> int:
        """Return the token that `sample_tokens` would select. `candidates` must include every biased token."""
        _, log_normalizer, _, block_masses = self._unbiased
        scale = math.exp(log_normalizer - self._log_normalizer) if candidates.retains_other_tokens else 0.0
        noise = draw_sampling_noise(rng, len(block_masses))
        return _sample_blocks(self._logits, log_normalizer, block_masses, scale, *candidates[:2], noise)


@njit_cached("(float32[:], float64, int64[:], float64[:], int64[:, :], int64, float64)")
def _gather_candidates(
    logits: np.ndarray,
    log_normalizer: float,
    bias_ids: np.ndarray,
    biased_logprobs: np.ndarray,
    ranked_ids: np.ndarray,
    candidate_count: int,
    min_probability: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct ids and the probabilities of the biased tokens and of each ranking's leading tokens."""
    token_ids = np.empty(len(bias_ids) + ranked_ids.size, np.int64)
    probabilities, is_included, count = np.empty(len(token_ids)), np.zeros(len(logits), np.bool_), 0
    for token_id in bias_ids:
        token_ids[count], probabilities[count], is_included[token_id] = token_id, np.exp(biased_logprobs[count]), True
        count += 1
    for ranking in ranked_ids:
        for token_id in ranking[: candidate_count + len(bias_ids)]:
            if not is_included[token_id]:
                token_ids[count], is_included[token_id] = token_id, True
                probabilities[count] = np.exp(logits[token_id] - log_normalizer)
                if probabilities[count] < min_probability:
                    break
                count += 1
    return token_ids[:count], probabilities[:count]


@njit_cached()
def _compute_block(
    logits: np.ndarray, log_normalizer: float, scale: float, block: int, token_ids: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return one block's probabilities times `scale`, with `weights` in place of those of `token_ids`."""
    start, block_weights = block * BLOCK_SIZE, np.zeros(BLOCK_SIZE)
    for offset in range(min(BLOCK_SIZE, len(logits) - start) if scale else 0):
        block_weights[offset] = scale * np.exp(logits[start + offset] - log_normalizer)
    for index, token_id in enumerate(token_ids):
        if token_id // BLOCK_SIZE == block:
            block_weights[token_id - start] = weights[index]
    return block_weights


@njit_cached("(float32[:], float64, float64[:], float64, int64[:], float64[:], float64[:])", error_model="numpy")
def _sample_blocks(
    logits: np.ndarray,
    log_normalizer: float,
    block_masses: np.ndarray,
    scale: float,
    token_ids: np.ndarray,
    weights: np.ndarray,
    noise: np.ndarray,
) -> int:
    """Sample from the cached probabilities times `scale`, with `weights` in place of those of `token_ids`."""
    other_masses, masses = block_masses.copy(), np.zeros(len(block_masses))
    for index, token_id in enumerate(token_ids):
        other_masses[token_id // BLOCK_SIZE] -= np.exp(logits[token_id] - log_normalizer)
        masses[token_id // BLOCK_SIZE] += weights[index]
    for block in range(len(masses)):
        if other_masses[block] < MIN_SUBTRACTED_MASS * block_masses[block]:
            masses[block] = _compute_block(logits, log_normalizer, scale, block, token_ids, weights).sum()
        else:
            masses[block] += scale * other_masses[block]
        masses[block] /= noise[BLOCK_SIZE + block]
    block = int(masses.argmax())
    block_weights = _compute_block(logits, log_normalizer, scale, block, token_ids, weights)
    for offset in range(BLOCK_SIZE):
        block_weights[offset] /= noise[offset]
    return block * BLOCK_SIZE + block_weights.argmax()


@njit_cached("(float32[:], float64, int64[:], float64[:])")
def _apply_bias(
    logits: np.ndarray, log_normalizer: float, bias_ids: np.ndarray, bias_values: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the log normalizer after the bias, and the logprobs of `bias_ids`."""
    logprobs, unbiased_mass, biased_mass = np.empty(len(bias_ids)), 1.0, 0.0
    for index, token_id in enumerate(bias_ids):
        unbiased_mass -= np.exp(logits[token_id] - log_normalizer)
        biased_mass += np.exp(logits[token_id] - log_normalizer + bias_values[index])
    if unbiased_mass < MIN_SUBTRACTED_MASS:
        unbiased_logits, unbiased_mass = logits.copy(), 0.0
        for token_id in bias_ids:
            unbiased_logits[token_id] = -np.inf
        for logit in unbiased_logits:
            unbiased_mass += np.exp(logit - log_normalizer)
    log_normalizer += np.log(unbiased_mass + biased_mass)
    for index, token_id in enumerate(bias_ids):
        logprobs[index] = logits[token_id] + bias_values[index] - log_normalizer
    return log_normalizer, logprobs


@njit_cached("(float32[:], float64, int64[:], int64[:], float64[:], int64)")
def _merge_top_logprobs(
    logits: np.ndarray,
    log_normalizer: float,
    cached_ids: np.ndarray,
    bias_ids: np.ndarray,
    biased_logprobs: np.ndarray,
    count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the top `count` ids and logprobs, by merging `bias_ids` with the unbiased ids of sorted `cached_ids`."""
    top_ids, top_logprobs = np.empty(count, np.int64), np.empty(count)
    is_biased, is_merged, cursor = np.zeros(len(logits), np.bool_), np.zeros(len(bias_ids), np.bool_), 0
    for token_id in bias_ids:
        is_biased[token_id] = True
    for rank in range(count):
        while cursor < len(cached_ids) and is_biased[cached_ids[cursor]]:
            cursor += 1
        best = -1
        for index in range(len(bias_ids)):
            if not is_merged[index] and (best < 0 or biased_logprobs[index] > biased_logprobs[best]):
                best = index
        if best >= 0 and (
            cursor == len(cached_ids) or biased_logprobs[best] >= logits[cached_ids[cursor]] - log_normalizer
        ):
            top_ids[rank], top_logprobs[rank], is_merged[best] = bias_ids[best], biased_logprobs[best], True
        else:
            top_ids[rank], top_logprobs[rank] = cached_ids[cursor], logits[cached_ids[cursor]] - log_normalizer
            cursor += 1
    return top_ids, top_logprobs


@njit_cached("(float64[:], float64)")
def _invert_cdf(logprobs: np.ndarray, uniform_sample: float) -> int:
    """Return the first index whose cumulative probability exceeds `uniform_sample`, or `len(logprobs)` if none does."""
    cumulative_probability = 0.0
    for index, logprob in enumerate(logprobs):
        cumulative_probability += np.exp(logprob)
        if cumulative_probability > uniform_sample:
            return index
    return len(logprobs)
