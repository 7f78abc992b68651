"""A recovered key. It is the operator's secret, so it is stored only in a run's private files."""

from functools import cached_property
from typing import Literal

import numpy as np
from pydantic import Field

from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.key_search.constructions import CONSTRUCTIONS, Construction
from smoothmark_attacker.state import StateRecord

KeySource = Literal["published", "short", "searched"]


class RecoveredKey(StateRecord):
    construction: str
    key: int = Field(repr=False)  # This may differ from the operator's key in bits that affect no green list.
    key_source: KeySource
    shuffled_tokens: int  # The construction's `permutation_size`.
    vocabulary_size: int
    context_width: int
    gamma: float
    delta: float
    entropy_gate: float | None = None

    @property
    def top_candidates_only(self) -> bool:
        """Whether the endpoint biases only its top candidates. Testing one token then costs one permutation."""
        return self._keyed_construction.top_candidates_only

    def get_green_mask(self, prefix: TokenIds) -> np.ndarray:
        """Return the boolean [vocabulary] green list after `prefix`."""
        return self.is_green(prefix, np.arange(self.vocabulary_size))

    def is_green(self, prefix: TokenIds, tokens: np.ndarray) -> np.ndarray:
        greenlist_size = int(self.gamma * self.shuffled_tokens)
        return self._keyed_construction.compute_ranks(prefix, np.asarray(tokens)) < greenlist_size

    @cached_property
    def _keyed_construction(self) -> Construction:
        return CONSTRUCTIONS[self.construction](self.key, self.shuffled_tokens, self.context_width)
