"""Prefixes for the probe's requests, and their top-K logprobs."""

from collections.abc import Sequence

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.logit_extraction import TopLogprobs, TopLogprobsRequest

MIN_CANDIDATE_COUNT = 16


def build_random_prefixes(attack: Attack, count: int) -> list[list[int]]:
    """Return `count` prompts of random words, in the endpoint's format."""
    return [attack.build_prompt_ids(words) for words in attack.reference.sample_word_prefixes(count)]


def select_high_entropy_prefixes(attack: Attack, count: int) -> list[list[int]]:
    """Return the `count` random prefixes after which two samples of the reference are least likely to be equal."""
    candidates = build_random_prefixes(attack, max(count, MIN_CANDIDATE_COUNT))
    return [candidates[index] for index in np.exp(2 * attack.reference.logprobs(candidates)).sum(1).argsort()[:count]]


def request_top_logprobs(attack: Attack, prefixes: Sequence[TokenIds]) -> list[TopLogprobs]:
    return attack.reader.look(list(map(TopLogprobsRequest, prefixes)))
