"""The interface of a logit extractor. An unsupported operation raises `NoRoute`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import log_softmax

from smoothmark_attacker.client.capabilities import EndpointCapabilities
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.errors import NoRoute

MIN_LOGPROB = -100.0  # The logprob assigned to a token that is omitted or has zero probability.
TOKENS_PER_SLICE = 2048  # The number of logits extracted between two progress reports.

# The prefixes, and the token ids to extract after each prefix.
LogitQuery = tuple[Sequence[TokenIds], Sequence[int]]


@dataclass(frozen=True)
class TopLogprobsRequest:
    prefix: TokenIds
    bias: dict[int, float] = field(default_factory=dict)  # It may have up to `max_bias_entries` entries.
    seed: int = 0


@dataclass(frozen=True)
class TopLogprobs:
    """The top-K tokens after a prefix in descending order, and one sample from the full distribution.

    `look` is the request. `tokens` and `logprobs` have shape [K]. `drawn` is the sampled token's id and logprob.
    """

    look: TopLogprobsRequest
    tokens: np.ndarray
    logprobs: np.ndarray
    drawn: tuple[int, float] | None
    # It is set if the logprobs are too noisy to compute the tail mass by subtraction.
    estimated_tail_mass: float | None = None

    @property
    def tail_mass(self) -> float:
        return self.estimated_tail_mass or max(0.0, 1 - float(np.exp(self.logprobs).sum()))


class LogitExtractor:
    max_bias_entries = 0  # The largest logit_bias with which a request still returns true logprobs.
    precision = 0.01  # The error of an extracted logit.

    def __init__(self, vocab_size: int, capabilities: EndpointCapabilities) -> None:
        self.vocab_size, self._capabilities = vocab_size, capabilities

    def with_precision(self, precision: float) -> "LogitExtractor":
        """Return an extractor whose error may be as large as `precision`, if that saves queries."""
        return self

    def look(self, looks: Sequence[TopLogprobsRequest], depth: int = 0) -> list[TopLogprobs]:
        """Return the top logprobs for each request in `looks`, paginated to `depth` tokens if that is supported."""
        raise self._build_unsupported_error()

    def extend_top_logprobs(self, results: Sequence[TopLogprobs], depth: int) -> list[TopLogprobs]:
        """Return `results` extended to `depth` tokens, if the endpoint supports pagination."""
        return self.look([result.look for result in results], depth)

    def sample_tail_tokens(
        self, tail_requests: Sequence[tuple[TopLogprobs, int, int]]
    ) -> list[list[tuple[int, float]]]:
        """For each (top logprobs, count, seed), sample (token id, unbiased logprob) pairs from outside the top K."""
        raise self._build_unsupported_error()

    def read(self, readings: Sequence[LogitQuery]) -> list[np.ndarray]:
        """For each query in `readings`, return logits of shape [prefix, token], relative to its first token's logit."""
        raise self._build_unsupported_error()

    def get_full_logprobs(
        self, prefixes: Sequence[TokenIds], on_progress: Callable[[int], None] = lambda tokens: None
    ) -> np.ndarray:
        """Return logprobs of shape [prefix, vocabulary]. `on_progress` receives each batch's logit count."""
        anchor = self._select_anchor(prefixes)
        other_ids = np.delete(np.arange(self.vocab_size), anchor)
        # Tokens with the same string have adjacent ids, so interleaving puts them in different groups.
        logits, stride = np.zeros((len(prefixes), self.vocab_size)), self._get_slice_count()
        for start in range(stride):
            tokens = other_ids[start::stride].tolist()
            logits[:, tokens] = self.read([(prefixes, [anchor, *tokens])])[0][:, 1:]
            on_progress(len(prefixes) * len(tokens))
        return log_softmax(logits, axis=1).astype(np.float32)

    def _select_anchor(self, prefixes: Sequence[TokenIds]) -> int:
        raise self._build_unsupported_error()

    def _get_slice_count(self) -> int:
        return max(1, self.vocab_size // TOKENS_PER_SLICE)

    def _build_unsupported_error(self) -> NoRoute:
        return NoRoute(f"no route: this method needs more than the endpoint offers: {self._capabilities.access}")


def partition_tokens(
    tokens: Sequence[int], max_size: int, collision_key: Callable[[int], str] | None = None
) -> list[list[int]]:
    """Split `tokens` into the fewest groups of at most `max_size` in which no `collision_key` repeats."""
    group_count = -(-len(tokens) // max_size)
    if collision_key and tokens:
        tokens = sorted(tokens, key=collision_key)
        group_count = max(group_count, *Counter(map(collision_key, tokens)).values())
    return [list(tokens[start::group_count]) for start in range(group_count)]
