"""The interface that every watermark implements for the sampler and the detector."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from smoothmark_server.watermarks.options import WatermarkOptions
from smoothmark_server.watermarks.primitives.contexts import extract_ngrams, has_repeated_suffix, hash_rows
from smoothmark_server.watermarks.primitives.statistics import compute_skewed_tails, compute_z_score
from smoothmark_server.watermarks.sparse_steering import SparseSteering
from smoothmark_server.watermarks.variants import Variant
from smoothmark_shared import defaults
from smoothmark_shared.errors import InputError

if TYPE_CHECKING:
    from smoothmark_shared.models.runner import ModelRunner
    from smoothmark_shared.models.vocabulary import Vocabulary

# The default and example keys of transformers, MarkLLM, vLLM, SGLang, TextSeal and the papers' reference code.
PUBLISHED_KEYS = frozenset({0, 42, 852774, 15485863})
GUESSABLE_KEY_BITS = 40  # An exhaustive search of this many bits takes a day on one machine.
PUBLISHED_KEY_WEAKNESS = "The key is a published default or example, so anyone can remove or forge the watermark."
SHORT_SEED_WEAKNESS = (
    "The green lists come from a 32-bit seed, however long the key is. A search of every seed takes minutes, "
    "and then removal and forgery are exact. The `keyed` watermark uses the whole key."
)


@dataclass(frozen=True)
class WatermarkParams:
    """The arguments of every scheme. `gamma` is the green fraction, and `delta` the bias added to green logits."""

    vocab_size: int
    key: int = field(repr=False)
    gamma: float = defaults.GAMMA
    delta: float = defaults.DELTA
    options: WatermarkOptions | None = field(default=None, repr=False)
    vocabulary: "Vocabulary | None" = field(default=None, repr=False)  # the watermarked model's tokenizer

    def __post_init__(self) -> None:
        if not -(2**63) <= self.key < 2**64:
            raise InputError("the key must fit a 64-bit integer")
        if not 0 < self.gamma < 1:
            raise InputError(f"gamma must be in (0, 1), got {self.gamma}")
        if not 0 <= self.delta <= 50:
            raise InputError(f"delta must be in [0, 50], got {self.delta}")


class Watermark:
    """The base class, which applies no watermark. A scheme overrides `mark` or `steer`, and `score`."""

    Options: ClassVar[type[WatermarkOptions]] = WatermarkOptions

    context_width = 0  # the number of preceding tokens that seed the watermark
    # The id that left-pads an incomplete context. With None, a token is not watermarked until its context is full.
    padding: int | None = None
    sees_prompt = True  # False if contexts contain only generated tokens
    marks_last = False  # True if `mark` is applied after temperature and truncation
    transforms_greedy_decoding = False  # True if greedy decoding takes the argmax after `steer` instead of before it
    reads_logits = False  # True if the bias depends on the logits that it is added to
    keeps_state = False  # True if only the result of `start_reply` can generate, so that no output may be cached
    # The moments of one token's score under the null hypothesis (unwatermarked text).
    null_mean, null_std = 0.0, 1.0
    null_skewness = 0.0  # Validation estimates it for a plug-in, and the default `tail_probabilities` uses it.
    uses_entropy_weights = False  # True if a built-in scheme's p-value gives predictable tokens less weight
    # True if scoring a token is expensive, so that an evaluator should score only a sample of the candidates.
    has_expensive_scores = False
    # An assumption of the detector, which is reported with a negative verdict.
    caveat: str | None = None

    def __init__(self, params: WatermarkParams) -> None:
        self.params = params
        self.options: Any = params.options or self.Options()

    @classmethod
    def select_class(cls, field_names: Collection[str]) -> type["Watermark"]:
        """Return the class for a configuration with `field_names`, if one project has several algorithms."""
        return cls

    def list_variants(self) -> list[Variant]:
        """List the variants that the options leave open, starting with this one. With fewer than 2, none is open."""
        return []

    # Generation

    def mark(self, prefixes: Sequence[Sequence[int]], logits: Tensor) -> Tensor:
        """Apply the watermark to next-token logits, before the request's `logit_bias`.

        Args:
            prefixes: The token ids that precede each row. The result must not depend on earlier calls.
            logits: Shape [batch_size, vocab_size].

        Returns:
            The watermarked logits, shape [batch_size, vocab_size].
        """
        return logits

    def mark_replies(
        self, prefixes: Sequence[Sequence[int]], generated_counts: Sequence[int], logits: Tensor
    ) -> Tensor:
        """Like `mark`, where each prefix ends in `generated_counts[row]` output tokens. At 0 the two must agree."""
        return self.mark(prefixes, logits)

    def steer(self, tokens: Sequence[int], generated: int, probabilities: Tensor) -> Tensor:
        """Transform one sequence's next-token distribution immediately before sampling.

        Args:
            tokens: The prompt and output token ids so far.
            generated: The number of output tokens at the end of `tokens`.
            probabilities: Shape [vocab_size].

        Returns:
            The distribution to sample from, shape [vocab_size].
        """
        return probabilities

    def steer_batch(
        self, prefixes: Sequence[Sequence[int]], generated_counts: Sequence[int], probabilities: Tensor
    ) -> Tensor:
        """Apply `steer` to each row of `probabilities`, on the host. A scheme with a GPU kernel overrides this."""
        rows = map(self.steer, prefixes, generated_counts, probabilities.cpu())
        return torch.stack([torch.as_tensor(row) for row in rows]).to(probabilities)

    def create_sparse_steering(
        self, prompt: Sequence[int], logits: np.ndarray, max_bias_count: int
    ) -> SparseSteering | None:
        """Precompute `steer` for the first output token after `prompt`, or return None if the scheme cannot.

        Args:
            prompt: The prompt's token ids.
            logits: The logits before any logit bias, shape [vocab_size].
            max_bias_count: The maximum number of tokens that a request will bias.
        """
        return None

    @property
    def changes_sampling(self) -> bool:
        return type(self).steer is not Watermark.steer

    @property
    def key_watermarks(self) -> Sequence["Watermark"]:
        """One single-key watermark for each of the server's keys."""
        return (self,)

    def select_for_request(self, rng: np.random.Generator) -> "Watermark":
        """Select one of `key_watermarks` for a request. Clients must not be able to control or predict `rng`."""
        return self

    def start_reply(self, rng: np.random.Generator) -> "Watermark":
        """If `keeps_state`, return a new watermark for one reply, which the engine calls once per generated token."""
        return self

    def get_reply_contexts(self, tokens: Sequence[int], generated: int) -> np.ndarray:
        """Return the context of each output token that has one, then the next token's: [count, context_width]."""
        ids, width = self._get_context_tokens(tokens, generated), self.context_width
        return extract_ngrams([np.array([*ids, 0])], width, width)[:, :-1]

    def _get_context_tokens(self, tokens: Sequence[int], generated: int) -> list[int]:
        """Return the padded token ids whose windows are the contexts of the output."""
        width = self.context_width
        visible_count = generated + width if self.sees_prompt else generated
        ids = list(tokens[max(0, len(tokens) - visible_count) :])
        return ids if self.padding is None else [self.padding] * (generated + width - len(ids)) + ids

    def get_unused_context(
        self, tokens: Sequence[int], generated: int, history: int | None = None
    ) -> tuple[int, ...] | None:
        """Return the next token's context, or None if it is incomplete or has already occurred in the output.

        This is repeated context masking, without which the text would loop. `history` limits the number of earlier
        positions that are compared.
        """
        width = self.context_width
        ids = self._get_context_tokens(tokens, generated)
        if history is not None:
            del ids[: max(0, len(ids) - width - history)]
        if len(ids) < width or has_repeated_suffix(ids, width):
            return None
        return tuple(ids[len(ids) - width :])

    # Detection

    def score(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Compute the per-token detection scores. Higher values are evidence of the watermark.

        Args:
            contexts: The preceding token ids, shape [token_count, context_width].
            tokens: Shape [token_count].

        Returns:
            The scores, shape [token_count].
        """
        raise InputError("this watermark has no detector")

    @property
    def has_detector(self) -> bool:
        scheme = type(self.key_watermarks[0])
        return scheme.score is not Watermark.score or scheme.score_texts is not Watermark.score_texts

    @cached_property
    def has_token_scores(self) -> bool:
        """Whether `score` returns the detector's scores. False where only `score_texts` does."""
        watermark = self.key_watermarks[0]
        if type(watermark).score_texts is Watermark.score_texts:
            return self.has_detector
        texts = [np.random.default_rng(0).integers(self.params.vocab_size, size=watermark.first_scored_index + 64)]
        ngrams, expected = watermark.extract_ngrams(texts), watermark.score_texts(texts)
        try:
            return bool(np.allclose(watermark.score(ngrams[:, :-1], ngrams[:, -1]), expected))
        except (InputError, NotImplementedError, TypeError, ValueError):  # `score` is missing or a stub
            return False

    def ngram_ids(self, contexts: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return an integer for each n-gram, equal for n-grams whose scores are equal by construction.

        The detector counts each id once per text. The shapes are those of `score`.
        """
        return hash_rows(np.column_stack([contexts, tokens]))

    @property
    def first_scored_index(self) -> int:
        """The index of the first token of a text that has a score."""
        return self.context_width

    def extract_ngrams(self, texts: Sequence[np.ndarray]) -> np.ndarray:
        """Return the n-gram at each scored position of all `texts`, shape [position_count, context_width + 1]."""
        return extract_ngrams(texts, self.context_width, self.first_scored_index)

    def score_texts(self, texts: Sequence[np.ndarray]) -> np.ndarray:
        """Return the concatenated scores from `first_scored_index` on. Override it to use more than n-grams."""
        ngrams = self.extract_ngrams(texts)
        return self.score(ngrams[:, :-1], ngrams[:, -1])

    def weigh(self, ids: np.ndarray) -> np.ndarray | None:
        """Return a weight for each score of a text, or None for equal weights. It must not depend on the key."""
        return None

    def tail_probabilities(self, total: float, count: float) -> tuple[float, float]:
        """Return P(S ≥ total) and P(S ≤ total), where S is the sum of `count` scores under the null hypothesis."""
        z = compute_z_score(total, count, self.null_mean, self.null_std)
        return compute_skewed_tails(z, self.null_skewness / count**0.5)

    def compute_native_report(self, ids: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> dict[str, Any] | None:
        """Reproduce the output of the scheme's reference detector, with its main statistic under "score".

        Args:
            ids: All token ids of the text, shape [token_count].
            scores: Shape [token_count - first_scored_index].
            weights: The same shape as `scores`.
        """
        return None

    @cached_property
    def model(self) -> "ModelRunner":
        """The watermarked model, loaded on first use, for a detector that needs it."""
        from smoothmark_shared.models.runner import ModelRunner

        if self.params.vocabulary is None:
            raise InputError("this detector needs a model, but params.vocabulary is None: use WatermarkSettings")
        return ModelRunner.from_pretrained(self.params.vocabulary.checkpoint_name, dtype="float32")

    def list_weaknesses(self) -> list[str]:
        """Describe how the key can be recovered without breaking the scheme. No sentence may reveal the key."""
        if type(self) is Watermark:
            return []
        if self.params.key in PUBLISHED_KEYS:
            return [PUBLISHED_KEY_WEAKNESS]
        if self.params.key.bit_length() <= GUESSABLE_KEY_BITS:
            return ["The key is a small number, which a search finds. Use 64 random bits."]
        return []
