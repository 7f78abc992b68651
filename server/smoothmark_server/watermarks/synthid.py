"""SynthID-Text tournament sampling, with a weighted-mean detector.

With a configuration, it reproduces that project's sampling. Without one, the layer keys are derived from the key,
contexts include the prompt, and only the most likely tokens enter the tournament.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from smoothmark_server.watermarks.base import PUBLISHED_KEY_WEAKNESS, Watermark, WatermarkParams
from smoothmark_server.watermarks.options import WatermarkOptions
from smoothmark_server.watermarks.primitives.contexts import has_new_context
from smoothmark_server.watermarks.primitives.keyed_functions import emulate_cuda_randint
from smoothmark_server.watermarks.primitives.statistics import compute_binomial_tails, estimate_null_moments
from smoothmark_server.watermarks.primitives.tournament import (
    apply_tournament,
    compute_mean_g_values,
    hash_layer_keys,
    hash_ngrams,
)
from smoothmark_server.watermarks.sparse_steering import SparseSteering, rank_tokens
from smoothmark_server.watermarks.synthid_options import SynthIDOptions
from smoothmark_server.watermarks.variants import Variant
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.transfer import to_device
from smoothmark_shared.models.triton_support import supports_triton

DEPTH, NGRAM_LENGTH = 30, 5  # DeepMind's defaults
MAX_CANDIDATES, MIN_PROBABILITY = 1024, 1e-12
NEGLIGIBLE_MASS = 1e-7  # Omitting this much from a tournament changes its result no more than float32 rounding does.
# Each layer consumes entropy, so later layers carry less evidence. At depth 30, these are DeepMind's weights.
FIRST_LAYER_WEIGHT, LAST_LAYER_WEIGHT = 10, 1
NULL_SAMPLE_COUNT = 2**16
PUBLISHED_LAYER_KEYS = {654, 400, 836, 123, 340, 443, 597, 160, 57}  # the first keys of every published example


class SynthID(Watermark):
    Options: ClassVar[type[WatermarkOptions]] = SynthIDOptions
    has_expensive_scores = uses_entropy_weights = True

    def __init__(self, params: WatermarkParams) -> None:
        super().__init__(params)
        options: SynthIDOptions = self.options
        self.context_width = (options.ngram_len or NGRAM_LENGTH) - 1
        if options.ngram_len:
            self.sees_prompt, self.padding = False, None if options.skip_first_ngram_calls else 0
            self.transforms_greedy_decoding = True
        self._keys = np.array(options.keys or np.random.default_rng(params.key % 2**64).integers(2**31, size=DEPTH))
        self._sampling_table, self._leaf_count = _create_sampling_table(options), options.leaf_count
        self._initial_state = hash_layer_keys(self._keys) if options.uses_deepmind_hash else 1
        # If the table size is a power of two, only the low bits of the hash, and of its inputs, affect the g-value.
        table_size = len(self._sampling_table)
        self._hash_mask = table_size - 1 if table_size & (table_size - 1) == 0 else -1
        self.null_mean = float(self._sampling_table.mean()) if table_size else 0.5
        if self.null_mean in (0, 1):
            raise InputError("sampling_table_size is too small: every entry of the table is the same")
        self._layer_weights = np.interp(
            np.arange(len(self._keys)), (0, DEPTH - 1), (FIRST_LAYER_WEIGHT, LAST_LAYER_WEIGHT)
        )
        # The layers' g-values correlate, depending on their keys, so the variance is measured for these keys.
        if 0 < self._hash_mask < NULL_SAMPLE_COUNT:
            self.null_std = float(self._score_states(np.arange(table_size), self._layer_weights).std())
        else:
            states = np.random.default_rng(0).integers(-(2**63), 2**63, size=NULL_SAMPLE_COUNT)
            self.null_std, _ = estimate_null_moments(self._score_states(states, self._layer_weights))
        # The number of independent, equally weighted layers that would give this variance.
        self._effective_depth = self.null_mean * (1 - self.null_mean) / self.null_std**2

    def list_variants(self) -> list[Variant]:
        return self.options.list_variants()

    def _select_context(self, tokens: Sequence[int], generated: int) -> tuple[int, ...] | None:
        history = None if self.options.ngram_len is None else self.options.repetition_history
        return self.get_unused_context(tokens, generated, history)

    def _select_candidates(self, probabilities: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """Split `probabilities`, shape [..., vocab_size], after the configuration's `temperature` and `top_k`.

        Returns:
            The probabilities of the tournament's candidates; their ids, or None for the full vocabulary; and the
            probabilities of the other tokens. The tournament redistributes only the candidates' mass, so it remains
            non-distortionary.
        """
        options, vocab_size = self.options, probabilities.shape[-1]
        if options.ngram_len is None:
            values, token_ids = probabilities.topk(min(MAX_CANDIDATES, vocab_size), sorted=False)
            candidates = values * (values > MIN_PROBABILITY)
            return candidates, token_ids, probabilities.scatter(-1, token_ids, values - candidates)
        candidates, top_ids = probabilities, None
        if options.candidate_count is not None:
            candidates, top_ids = probabilities.topk(min(options.candidate_count, vocab_size), sorted=False)
        if options.candidate_count is not None or options.temperature != 1:
            candidates = (candidates.log() / options.temperature).softmax(-1)
        return candidates, top_ids, torch.zeros_like(probabilities)

    def _apply_tournament(self, context: tuple[int, ...], token_ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the winner's distribution over `token_ids`, with the same total mass as `weights`."""
        support, result = weights.nonzero()[0], np.zeros(len(weights), weights.dtype)
        states, masses = hash_ngrams(np.array([context]), token_ids[support], self._initial_state), weights[support]
        winners = apply_tournament(masses.astype(float), states, self._keys, self._sampling_table, self._leaf_count)
        result[support] = winners * masses.sum()
        return result

    def steer(self, tokens: Sequence[int], generated: int, probabilities: Tensor) -> Tensor:
        candidates, token_ids, others = self._select_candidates(probabilities.cpu())
        if (context := self._select_context(tokens, generated)) is not None:
            host_ids = np.arange(len(candidates)) if token_ids is None else token_ids.numpy()
            candidates = torch.from_numpy(self._apply_tournament(context, host_ids, candidates.numpy()))
        return _merge_candidates(candidates, token_ids, others).to(probabilities.device)

    def steer_batch(
        self, prefixes: Sequence[Sequence[int]], generated_counts: Sequence[int], probabilities: Tensor
    ) -> Tensor:
        device = probabilities.device
        if not supports_triton(device) or type(self).steer is not SynthID.steer:
            return super().steer_batch(prefixes, generated_counts, probabilities)
        from smoothmark_server.watermarks.primitives.triton_kernels import tournament

        contexts = list(map(self._select_context, prefixes, generated_counts))
        ngrams = np.array([context or (0,) * self.context_width for context in contexts])
        states = hash_ngrams(ngrams[:, :-1], ngrams[:, -1], self._initial_state)
        candidates, token_ids, others = self._select_candidates(probabilities)
        keys, sampling_table = to_device(self._keys, device), to_device(self._sampling_table, device)
        winners = tournament.apply_tournament(candidates, token_ids, states, keys, sampling_table, self._leaf_count)
        if None in contexts:
            winners = candidates.where(to_device([context is None for context in contexts], device)[:, None], winners)
        return _merge_candidates(winners, token_ids, others)

    def create_sparse_steering(
        self, prompt: Sequence[int], logits: np.ndarray, max_bias_count: int
    ) -> SparseSteering | None:
        """A bias does not reorder the other tokens, so each candidate is biased or among the most likely."""
        options, top_k = self.options, self.options.candidate_count
        if type(self).steer is not SynthID.steer or (top_k or 0) > MAX_CANDIDATES:
            return None
        if top_k is None and (options.temperature != 1 or self._leaf_count > 2):
            return None  # These amplify the tail of the distribution, so it is never negligible.
        count, steer_candidates = top_k or MAX_CANDIDATES, partial(self._steer_sparse, self._select_context(prompt, 0))
        ranked_ids = rank_tokens(logits, count + max_bias_count)
        if top_k:
            return SparseSteering(ranked_ids, count, steer_candidates, retains_other_tokens=False)
        return SparseSteering(ranked_ids, count, steer_candidates, min_probability=MIN_PROBABILITY)

    def _steer_sparse(
        self, context: tuple[int, ...] | None, token_ids: np.ndarray, probabilities: np.ndarray
    ) -> np.ndarray | None:
        if self.options.candidate_count is not None:
            return self._steer_top_k(context, token_ids, probabilities)
        if context is None:
            return probabilities
        candidates = probabilities * (probabilities > MIN_PROBABILITY)
        if self.options.ngram_len is not None:
            if probabilities.sum() < 1 - NEGLIGIBLE_MASS:
                return None
        elif np.count_nonzero(candidates) > MAX_CANDIDATES:
            candidates[candidates.argpartition(-MAX_CANDIDATES)[:-MAX_CANDIDATES]] = 0
        return probabilities - candidates + self._apply_tournament(context, token_ids, candidates)

    def _steer_top_k(self, context: tuple[int, ...] | None, token_ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
        candidates = _merge_candidates(*self._select_candidates(torch.from_numpy(weights))).numpy()
        return candidates if context is None else self._apply_tournament(context, token_ids, candidates)

    def score(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return self._score_states(hash_ngrams(contexts, tokens, self._initial_state), self._layer_weights)

    def _score_states(self, states: np.ndarray, layer_weights: np.ndarray) -> np.ndarray:
        return compute_mean_g_values(states, self._keys, self._sampling_table, layer_weights)

    def ngram_ids(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return hash_ngrams(contexts, tokens, self._initial_state) & self._hash_mask

    def tail_probabilities(self, total: float, count: float) -> tuple[float, float]:
        return compute_binomial_tails(total * self._effective_depth, count * self._effective_depth, self.null_mean)

    def compute_native_report(self, ids: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> dict[str, Any] | None:
        options, width, depth = self.options, self.context_width, len(self._keys)
        if options.uses_deepmind_hash and self.params.vocabulary:  # DeepMind's detector stops at the first EOS token.
            ids = ids[: np.append(np.isin(ids, list(self.params.vocabulary.end_ids)), True).argmax()]
        ngrams = self.extract_ngrams([ids])[has_new_context(ids, width, width, options.repetition_history)]
        if not len(ngrams):
            return None
        states = hash_ngrams(ngrams[:, :-1], ngrams[:, -1], self._initial_state)
        mean, weighted_mean = (
            float(self._score_states(states, layer_weights).sum()) / len(states)
            for layer_weights in (np.ones(depth), np.linspace(FIRST_LAYER_WEIGHT, LAST_LAYER_WEIGHT, depth))
        )
        score = weighted_mean if options.detector_type == "weighted_mean" else mean
        verdict = None if options.threshold is None else score > options.threshold
        return {"score": score, "weighted_mean": weighted_mean, "tokens_scored": len(states), "verdict": verdict}

    def list_weaknesses(self) -> list[str]:
        return (
            [PUBLISHED_KEY_WEAKNESS]
            if PUBLISHED_LAYER_KEYS & set(self._keys[:3].tolist())
            else super().list_weaknesses()
        )


def _merge_candidates(candidates: Tensor, token_ids: Tensor | None, others: Tensor) -> Tensor:
    """Invert the split of `SynthID._select_candidates`. This modifies `others`."""
    return candidates if token_ids is None else others.scatter_add_(-1, token_ids, candidates)


def _create_sampling_table(options: SynthIDOptions) -> np.ndarray:
    if options.uses_deepmind_hash:
        return np.empty(0, np.uint8)
    seed, table_size = options.sampling_table_seed % 2**64, options.sampling_table_size
    if options.generator_device == "cpu":
        return torch.randint(0, 2, (table_size,), generator=torch.Generator().manual_seed(seed)).byte().numpy()
    return emulate_cuda_randint(np.uint64(seed), table_size, options.generator_threads)
