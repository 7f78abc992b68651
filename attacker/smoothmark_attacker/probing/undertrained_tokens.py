"""Under-trained tokens, whose embeddings are so similar that the model cannot distinguish them.

As outputs, their logits differ only by the watermark's δ. As inputs, substituting one for another changes only the
watermark's hash. The substitution test builds on that: it sends prefixes that differ only in these tokens, and any
difference in the logits or in the samples shows that the substituted positions are in the watermark's context.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.client.token_strings import REPLACEMENT_CHARACTER

MIN_DELTA = 0.4  # The unwatermarked logits of these tokens differ by up to this much, so a smaller δ is undetectable.
TARGET_NOISE_STD = 0.06  # Requests are repeated to average the endpoint's noise down to this.
CHEAP_QUERIES_PER_LOGIT = 0.1  # Below this cost, many repeats are affordable.
MAX_CHEAP_REPEATS, MAX_EXPENSIVE_REPEATS = 12, 2
# The numbers of output and input tokens, where one query extracts a group, one logit, or only a step of a search.
GROUP_SIZES, SINGLE_SIZES, SEARCH_SIZES = (20, 6), (10, 6), (8, 4)

Substitution = Mapping[int, int]  # From a distance to the end of the prefix, to an index into the input tokens.


class UndertrainedTokens:
    """The reference's under-trained tokens, filtered by what the endpoint can receive and return."""

    def __init__(self, attack: Attack, adjacent_token: int | None = None) -> None:
        """If `adjacent_token` is given, `input_ids` must survive retokenization between two copies of it."""
        self._attack, capabilities, tokens = attack, attack.allowances, attack.reference.undertrained_tokens
        self.group_size, self.variant_count = (
            GROUP_SIZES if capabilities.can_extract_groups else SINGLE_SIZES if capabilities.top_k else SEARCH_SIZES
        )
        is_cheap = capabilities.queries_per_logit < CHEAP_QUERIES_PER_LOGIT
        max_repeats = MAX_CHEAP_REPEATS if is_cheap else MAX_EXPENSIVE_REPEATS
        self.repeat_count = min(math.ceil((capabilities.noise / TARGET_NOISE_STD) ** 2) or 1, max_repeats)
        self.logit_std = math.hypot(capabilities.noise / self.repeat_count**0.5, capabilities.rounding / 12**0.5)
        self.decodable_ids = [
            token for token in tokens if REPLACEMENT_CHARACTER not in attack.vocabulary.decode([token])
        ]
        # A logit query samples its first token, and some servers omit a sampled token that is an incomplete character.
        self.token_ids = list(dict.fromkeys(self.decodable_ids[:1] + tokens))
        self.input_ids = [token for token in tokens if self._can_send_token(token, adjacent_token)]

    def extract_logits(self, prefixes: Sequence[TokenIds], tokens: Sequence[int] | None = None) -> np.ndarray:
        """Return [prefix, token] logits, averaged over repeats. `tokens` defaults to one group of these tokens."""
        query = (prefixes, self.token_ids[: self.group_size] if tokens is None else tokens)
        return np.mean([self._attack.reader.read([query])[0] for _ in range(self.repeat_count)], 0)

    def apply_substitution(self, words: TokenIds, substitution: Substitution, separator: TokenIds = ()) -> list[int]:
        """Insert input tokens into `words` as `substitution` specifies, and `separator` between all earlier words."""
        remaining_words = reversed(words)
        reversed_ids = [
            self.input_ids[substitution[distance]] if distance in substitution else next(remaining_words)
            for distance in range(max(substitution) + 1)
        ]
        reversed_ids += [token for word in remaining_words for token in (word, *separator)]
        return reversed_ids[::-1][len(separator) :]

    def _can_send_token(self, token: int, adjacent_token: int | None) -> bool:
        """Return whether `token` reaches the model unchanged, which can fail if the endpoint accepts only text."""
        attack, vocabulary = self._attack, self._attack.vocabulary
        if adjacent_token is not None:
            prefix = attack.retokenize(attack.build_prompt_ids([adjacent_token, token, adjacent_token]))
            return prefix[-2:] == [token, adjacent_token]
        sends_token_ids = attack.endpoint.accepts_token_ids and not attack.uses_chat
        return sends_token_ids or vocabulary.encode(vocabulary.decode([token]), as_prompt=False) == [token]


def build_substitutions(distances: Sequence[int], variant_count: int) -> list[Substitution]:
    """Return `variant_count` substitutions, each of which puts a different input token at all of `distances`."""
    return [dict.fromkeys(distances, index) for index in range(variant_count)]
