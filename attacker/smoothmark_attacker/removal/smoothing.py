"""The paper's attack: estimate green-list scores by Equation 3, then mix the two models' logits by Equation 5."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from cachetools import LRUCache

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.estimation.mixture import fit_mixture
from smoothmark_attacker.estimation.root_finding import GridRootFinder
from smoothmark_attacker.greenlist.smoothing_scores import TokenScores, compute_confidences, compute_inference_scores
from smoothmark_attacker.method import TokenMethod
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_attacker.state import NamedArrays, StateField, StateRecord
from smoothmark_attacker.temperature import scale_logits
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.sampling import apply_top_p, create_rng
from smoothmark_shared.progress import show_progress

UNIGRAM_PREFIX_COUNT = 100  # The AUC hardly improves with more.
CONTEXT_PREFIX_COUNT = 16  # Smaller, since the queries are repeated for every new context.
OFFSET_GRID = np.arange(-2.0, 11, 1.5)  # From no removal to an overcorrection of the same size.
INITIAL_OFFSET = 3.0  # Used until the first position has been observed.
PERMUTED_TOKEN_COUNT = 24
PERMUTATION_RNG_STREAM = 3
MAX_CACHED_CONTEXTS = 1024  # Each entry is a vocabulary-sized array.


def smooth_logits(target: Any, reference: Any, confidence: Any) -> Any:
    """Apply Equation 5 to [prefix, vocabulary] arrays or tensors."""
    return (1 - confidence) * target + confidence * reference


class ConfidenceCacheState(StateRecord):
    cached_contexts: np.ndarray  # [context, context width]
    cached_ranks: np.ndarray  # [context, vocabulary]: the confidences times the vocabulary size, which are integers.


class SmoothingAttack(TokenMethod):
    needs = Need.CONTINUATION | Need.WHOLE_DISTRIBUTIONS
    saves_inference = True
    # These are optional because the method also loads the scores that another method has saved.
    state_fields: ClassVar = {
        "context": StateField(
            "_scored_context",
            optional=True,
            encode=lambda context: np.array(context, np.int64),
            decode=lambda array: tuple(array.tolist()),
        ),
        "width": StateField("_context_width", int, optional=True),
        "offset_sums": StateField("_offset_finder.residual_sums", optional=True),
    }

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack)
        self._offset_finder = GridRootFinder(OFFSET_GRID, INITIAL_OFFSET)
        self._confidence_cache: LRUCache[tuple[int, ...], np.ndarray] = LRUCache(MAX_CACHED_CONTEXTS)
        self._token_scores: TokenScores | None = None
        self._scored_context: tuple[int, ...] = ()  # The context of `_token_scores`.
        self._natural_prefixes: list[list[int]] = []
        self._context_width = 0

    def prepare(self, planned_tokens: int) -> None:
        attack, width = self.attack, self.settings.context_width
        self._context_width = width = (probe_watermark(attack).context_width or 0) if width is None else width
        self.rebuild_derived_state()
        if width == 0 or planned_tokens == 0:
            context_ids = attack.vocabulary.encode(self.settings.context, as_prompt=False)
            if len(context_ids) < width:
                raise InputError(f"--context has {len(context_ids)} tokens, and must have at least {width} tokens")
            prefixes, self._scored_context = self._build_scoring_prefixes(context_ids), self._get_context(context_ids)
            logit_count = len(prefixes) * attack.vocabulary.size
            with show_progress("Recovering", logit_count, attack.format_query_count) as advance:
                self._set_scores(compute_inference_scores(attack, prefixes, advance))

    def estimate_queries(self, token_count: int) -> int:
        """Assume a fixed green list until the context width is known, and otherwise that no context repeats."""
        width = self._context_width or self.settings.context_width
        context_count = max(1, token_count) if width else int(self.settings.inference is None)
        distribution_count = token_count + context_count * self._get_prefix_count(width)
        return round(distribution_count * self.attack.queries_per_distribution)

    def load_estimate(self, estimate: NamedArrays) -> bool:
        saved_width = np.size(estimate.get("context", ()))
        if is_usable := TokenScores.is_stored_in(estimate) and self.settings.context_width in (None, saved_width):
            self.restore(estimate)
        return is_usable

    def logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        confidence = np.stack([self.get_confidences(prefix) for prefix in prefixes])
        target, reference = self.attack.whole(prefixes), self.attack.reference.logprobs(prefixes)
        smoothed = smooth_logits(target, reference, confidence)
        if self.settings.offset is None:
            # A context's few prefixes do not separate green from red, so its confidences approximate P(green).
            green_probability = confidence if self._context_width else self._green_probability
            self._update_offset(*map(torch.from_numpy, (smoothed, reference, confidence, green_probability)))
        return smoothed + (1 - confidence) * self.logit_offset

    @property
    def logit_offset(self) -> float:
        """The additive constant of the target's logits, which logprobs omit and Equation 5 depends on."""
        return self._offset_finder.root if self.settings.offset is None else self.settings.offset

    def get_confidences(self, prefix: TokenIds) -> np.ndarray:
        """Return the [vocabulary] confidences of Equation 4 for the context of `prefix`, querying on a cache miss."""
        if (context := self._get_context(prefix)) not in self._confidence_cache:
            with self.attack.request_log.enter_phase("infer"):
                scores = compute_inference_scores(self.attack, self._build_scoring_prefixes(prefix))
            self._confidence_cache[context] = compute_confidences(scores)
        return self._confidence_cache[context]

    def get_summary(self) -> dict[str, Any]:
        width = self._context_width
        return {"context_width": width, "offset": self.logit_offset, "prefixes": self._get_prefix_count(width)}

    def get_green_scores(self) -> np.ndarray | None:
        return self._token_scores.scores if self._token_scores else None

    def state(self) -> NamedArrays:
        size, cache = self.attack.vocabulary.size, dict(self._confidence_cache) if self._context_width else {}
        cache_state = ConfidenceCacheState(
            cached_contexts=np.array(list(cache), np.int64),
            cached_ranks=np.array([np.rint(row * size).astype(np.min_scalar_type(size)) for row in cache.values()]),
        )
        scores = self._token_scores.to_arrays() if self._token_scores else {}
        return super().state() | cache_state.to_arrays() | scores

    def restore(self, state: NamedArrays) -> None:
        super().restore(state)
        if ConfidenceCacheState.is_stored_in(state):
            cache_state = ConfidenceCacheState.from_arrays(state)
            for context, ranks in zip(cache_state.cached_contexts.tolist(), cache_state.cached_ranks, strict=True):
                self._confidence_cache[tuple(context)] = (ranks / len(ranks)).astype(np.float32)
        if TokenScores.is_stored_in(state):
            self._set_scores(TokenScores.from_arrays(state).scores)

    def rebuild_derived_state(self) -> None:
        self._context_width = width = self._context_width or len(self._scored_context)
        scoring_distributions = self._get_prefix_count(width) if width else 0
        self.queries_per_token = self.attack.queries_per_distribution * (1 + scoring_distributions)

    def _get_prefix_count(self, context_width: int | None) -> int:
        return self.settings.prefixes or (CONTEXT_PREFIX_COUNT if context_width else UNIGRAM_PREFIX_COUNT)

    def _set_scores(self, scores: np.ndarray) -> None:
        self._token_scores = TokenScores.from_scores(scores)
        self._confidence_cache[self._scored_context] = self._token_scores.confidences
        if not self._scored_context:
            self._green_probability = fit_mixture(scores).compute_green_probability(scores).astype(np.float32)

    def _get_context(self, prefix: TokenIds) -> tuple[int, ...]:
        return tuple(prefix[-self._context_width :]) if self._context_width else ()

    def _build_scoring_prefixes(self, prefix: TokenIds) -> list[list[int]]:
        """Return prefixes that end in the context of `prefix`, as in Section 3.1 of the paper."""
        context, count = self._get_context(prefix), self._get_prefix_count(self._context_width)
        if self.settings.prefix_source == "permute" and context:
            generator = create_rng(self.settings.seed, PERMUTATION_RNG_STREAM, *context)
            earlier_ids = np.array(prefix[: -self._context_width][-PERMUTED_TOKEN_COUNT:], np.int64)
            beginnings = [generator.permutation(earlier_ids).tolist() for _ in range(count)]
        else:
            self._natural_prefixes = self._natural_prefixes or self.attack.reference.get_natural_prefixes(count)
            beginnings = self._natural_prefixes
        return [self.attack.build_prompt_ids([*beginning, *context]) for beginning in beginnings]

    def _update_offset(
        self, smoothed: torch.Tensor, reference: torch.Tensor, confidence: torch.Tensor, green_probability: torch.Tensor
    ) -> None:
        """Fit the offset so that the estimated green mass after top-p equals the reference model's.

        The arguments are [prefix, vocabulary], except that `green_probability` is [vocabulary] for a fixed list.
        """

        def compute_green_mass(logits: torch.Tensor) -> float:
            probabilities = scale_logits(logits, [self.settings.temperature]).softmax(-1)
            return float((apply_top_p(probabilities, self.settings.top_p) * green_probability).sum())

        masses = [compute_green_mass(smoothed + (1 - confidence) * offset) for offset in OFFSET_GRID.tolist()]
        self._offset_finder.add_residuals(np.array(masses) - compute_green_mass(reference))
