"""The interface of the key search for one construction."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.key_search.constructions import Construction
from smoothmark_attacker.key_search.context_estimate import ContextEstimate
from smoothmark_attacker.key_search.errors import NoKey
from smoothmark_attacker.key_search.seed_search import SeedSearch

MAX_PREFIX_ATTEMPTS = 8  # Through a chat API, the context's tokens can merge with those of the preceding text.
CandidateGroups = Iterator[Sequence[Construction]]  # At most one member of each group is correct.


@dataclass(eq=False)
class KeySearchStrategy:
    name: ClassVar[str]

    attack: Attack
    context_width: int
    delta: float | None
    permutation_size: int
    estimate_cache: dict[tuple[int, ...], ContextEstimate]  # Strategies share this, so no context is queried twice.

    def can_send_contexts(self) -> bool:
        """Return whether the endpoint can receive the contexts that this search requires."""
        return True

    def matches_construction(self) -> bool | None:
        """Return whether the endpoint uses this construction, or None if that cannot be tested without the key."""
        return None

    def search_short_keys(self) -> CandidateGroups:
        raise NotImplementedError

    def search_all_keys(self, seed_search: SeedSearch) -> CandidateGroups:
        raise NotImplementedError

    @property
    def checkpoint_name(self) -> str:
        """The name under which the replay cache stores the progress of the exhaustive search."""
        return f"{self.name} {self.permutation_size}"

    def build_inconsistency_error(self) -> NoKey:
        reason = f"some green lists match the construction {self.name}, but no single key reproduces the others"
        return NoKey(reason, exhausted=False, construction=self.name)

    def build_prefixes(self, context: list[int], count: int = 1) -> list[list[int]]:
        """Return up to `count` prefixes that end in `context`, or none if no text that can be sent ends in it."""
        prefixes = (
            self.attack.retokenize(self.attack.build_prompt_ids([*words, *context]))
            for words in self.attack.reference.sample_long_prefixes(MAX_PREFIX_ATTEMPTS)
        )
        return list(islice((prefix for prefix in prefixes if prefix[len(prefix) - len(context) :] == context), count))

    def get_context_estimate(self, context: list[int], prefix_count: int = 1) -> ContextEstimate:
        if tuple(context) not in self.estimate_cache:
            prefixes = self.build_prefixes(context, prefix_count)
            self.estimate_cache[tuple(context)] = ContextEstimate(self.attack, prefixes, self.delta)
        return self.estimate_cache[tuple(context)]
