"""Search for the key in order of cost: published keys, short keys, and then every 32-bit seed."""

from collections.abc import Iterable, Sequence
from itertools import product

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.key_search.base import KeySearchStrategy
from smoothmark_attacker.key_search.constructions import (
    CONTEXT_CONSTRUCTIONS,
    SEED_COUNT,
    SELF_HASH_CONSTRUCTIONS,
    Construction,
    KeyTimesSum,
    UnigramConstruction,
    derive_unigram_seed,
)
from smoothmark_attacker.key_search.context_estimate import ContextEstimate
from smoothmark_attacker.key_search.errors import NoKey
from smoothmark_attacker.key_search.keys import KeySource, RecoveredKey
from smoothmark_attacker.key_search.kgw_key import KgwKeySearch
from smoothmark_attacker.key_search.multiplied_key import MultipliedKeySearch
from smoothmark_attacker.key_search.seed_search import SeedSearch
from smoothmark_attacker.key_search.unigram_key import UnigramKeySearch
from smoothmark_attacker.key_search.verification import VerificationSample, refine_gamma
from smoothmark_attacker.probing.result import ProbeResult

PUBLISHED_KEYS = (15485863, 0, 42)  # These are the defaults of Kirchenbauer et al., transformers and MarkLLM.
SELF_HASH_WIDTHS = range(4)  # All are tested: a min-hash often ignores a substitution, so the probe can underestimate.
# A wrong key's best split has a z-score of about 1.5, and passes both thresholds with a probability below 1e-6.
SCREENING_Z, CONFIRMATION_Z = 3.5, 5.0
MIN_DELTA_RATIO = 0.6  # A key that is correct in only half of the contexts gives half of the measured δ.


class KeySearcher:
    def __init__(self, attack: Attack, probe_result: ProbeResult) -> None:
        self._attack, self._probe_result = attack, probe_result
        self.seed_search = SeedSearch(attack.replay_cache, attack.settings.max_seeds)
        unpadded_size = 1 + max(token for token, raw in enumerate(attack.vocabulary.token_bytes) if raw)
        self._permutation_sizes = list(dict.fromkeys([attack.vocabulary.size, unpadded_size]))
        # Keys are verified on the top K if no other tokens are biased, or if no other logits can be extracted.
        self._uses_top_tokens = bool(
            probe_result.head_only or not (probe_result.green_list and attack.allowances.can_extract_logits)
        )
        self._samples: list[VerificationSample] = []
        self._covers_all_constructions = True

    def find_key(self) -> RecoveredKey:
        """Return a key that is confirmed against the endpoint, or raise NoKey with the reason."""
        if self._probe_result.green_list and self._probe_result.context_width is None:
            raise NoKey("the green lists depend on a context whose width could not be measured", exhausted=False)
        if self._uses_top_tokens and not self._attack.allowances.top_k:
            raise NoKey("verifying a key requires logprobs, and the endpoint returns none", exhausted=False)
        with self._attack.request_log.enter_phase("key search"):
            if key := self._find_confirmed_key([self._list_published_candidates()], "published"):
                return key
            strategies, construction = self._select_strategies()
            for strategy in strategies:
                if key := self._find_confirmed_key(strategy.search_short_keys(), "short"):
                    return key
            for strategy in strategies if self.seed_search.limit else ():
                if key := self._find_confirmed_key(strategy.search_all_keys(self.seed_search), "searched"):
                    return key
        if (limit := self.seed_search.limit) == SEED_COUNT:
            reason = "all 2^32 seeds were tested, and none reproduces the endpoint's green lists"
            raise self._build_exhausted_error(reason, construction)
        reason = f"it is not a published or short key, and --max-seeds allowed {limit:,} of the 2^32 seeds"
        hint = f"; the construction is {construction}, so an exhaustive search should find it" if construction else ""
        raise NoKey(reason + hint, exhausted=False, construction=construction)

    def _list_published_candidates(self) -> list[Construction]:
        """Return the schemes' default keys, under each construction that is consistent with the probe's result."""
        result, width, candidates = self._probe_result, self._probe_result.context_width or 0, list[Construction]()
        # Self-Hash costs one permutation per token, so it is tested only if the probe could not exclude it.
        may_be_self_hash = (
            result.head_only
            or (result.green_list and not self._attack.allowances.can_extract_logits)
            or not (result.watermark_found or result.twins_work)
        )
        for size in self._permutation_sizes:
            if result.green_list and not result.head_only and width == 0:
                candidates += [UnigramConstruction(derive_unigram_seed(key), size, 0) for key in PUBLISHED_KEYS]
                candidates.append(KeyTimesSum(0, size, 0))  # Under the key 0, all contexts share one list.
            elif result.green_list and not result.head_only:
                candidates += [cls(key, size, width) for key in PUBLISHED_KEYS for cls in CONTEXT_CONSTRUCTIONS]
            if may_be_self_hash:
                grid = product(PUBLISHED_KEYS, SELF_HASH_CONSTRUCTIONS, sorted({*SELF_HASH_WIDTHS, width}))
                candidates += [cls(key, size, hash_width) for key, cls, hash_width in grid if key]
        return candidates

    def _select_strategies(self) -> tuple[list[KeySearchStrategy], str | None]:
        """Return the strategies that may succeed, and the name of the construction if it is recognized."""
        result, width = self._probe_result, self._probe_result.context_width or 0
        if not result.green_list:
            raise NoKey("the endpoint's logprobs contain no green list to test other keys against", exhausted=False)
        if result.head_only:
            reason = "it is not a published key, and a Self-Hash search is infeasible at one permutation per key"
            raise NoKey(reason, exhausted=False)
        if not self._attack.allowances.can_extract_logits:
            raise NoKey("it is not a published key, and testing others requires a usable logit_bias", exhausted=False)
        estimate_cache: dict[tuple[int, ...], ContextEstimate] = {}
        strategies: list[KeySearchStrategy] = [
            cls(self._attack, width, result.delta, size, estimate_cache)
            for cls in ((MultipliedKeySearch, KgwKeySearch) if width else (UnigramKeySearch,))
            for size in self._permutation_sizes
        ]
        usable, undecided = [strategy for strategy in strategies if strategy.can_send_contexts()], []
        self._covers_all_constructions = usable == strategies
        for strategy in usable:
            if (is_match := strategy.matches_construction()) is None:
                undecided.append(strategy)
            elif is_match:
                return [strategy], strategy.name
        if not undecided:
            raise self._build_exhausted_error("no known construction produces these green lists under any key", None)
        return undecided, None

    def _build_exhausted_error(self, reason: str, construction: str | None) -> NoKey:
        """A GPU's `randperm` differs from the CPU's, so the message must not imply that such lists are safe."""
        is_exhausted = self._covers_all_constructions
        caveat = "lists made on a GPU are not covered" if is_exhausted else "some contexts could not be sent as text"
        return NoKey(f"{reason} ({caveat})", exhausted=is_exhausted, construction=construction)

    def _find_confirmed_key(self, groups: Iterable[Sequence[Construction]], source: KeySource) -> RecoveredKey | None:
        for group in filter(None, groups):
            self._samples = self._samples or [VerificationSample.collect_sample(self._attack, 0, self._uses_top_tokens)]
            z_scores = [self._samples[0].fit_split(candidate).z_score for candidate in group]
            best_candidate = group[z_scores.index(max(z_scores))]
            if max(z_scores) > SCREENING_Z and (key := self._confirm_candidate(best_candidate, source)):
                return key
        return None

    def _confirm_candidate(self, candidate: Construction, source: KeySource) -> RecoveredKey | None:
        """Test `candidate` on a held-out sample, which was not used to select it."""
        attack, result, uses_top_tokens = self._attack, self._probe_result, self._uses_top_tokens
        # If the probe measured δ on under-trained tokens, that is far more precise than the split's estimate.
        delta = None if result.twins_work is False else result.delta
        self._samples.append(VerificationSample.collect_sample(attack, len(self._samples), uses_top_tokens))
        split = self._samples[-1].fit_split(candidate)
        if split.z_score < CONFIRMATION_Z or (delta and not uses_top_tokens and split.delta < MIN_DELTA_RATIO * delta):
            return None
        split = (self._samples[0] + self._samples[-1]).fit_split(candidate)
        return RecoveredKey(
            construction=candidate.name,
            key=candidate.key,
            key_source=source,
            shuffled_tokens=candidate.permutation_size,
            vocabulary_size=attack.vocabulary.size,
            context_width=candidate.context_width,
            gamma=split.gamma if uses_top_tokens else refine_gamma(attack, candidate, split.gamma),
            delta=delta or split.delta,
            entropy_gate=result.entropy_gate,
        )
