"""The interface that every attack method offers to the generation loop and to the audit's evaluator."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import TokenIds
from smoothmark_attacker.client.reasoning import count_reasoning_tokens
from smoothmark_attacker.declarations import Goal, Need
from smoothmark_attacker.settings import ContextSettings, PaperSettings
from smoothmark_attacker.state import NamedArrays, Stateful
from smoothmark_attacker.temperature import scale_logits
from smoothmark_shared.models.sampling import apply_top_p, create_rng, sample_tokens

GENERATION_RNG_STREAM = 2


@dataclass
class GenerationState:
    """One sequence that is being generated."""

    index: int  # Of its prompt.
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)  # Generated so far.
    finished: bool = False
    temperature: float = 1
    prompt_text: str = ""  # The user's prompt, without the chat template, the system prompt and the history.


class GreenlistKey(Protocol):
    """A recovered key, which the evaluator compares with the provider's."""

    @property
    def context_width(self) -> int: ...

    def is_green(self, prefix: TokenIds, tokens: np.ndarray, /) -> np.ndarray: ...


class Method(Stateful):
    """Generates complete texts in `continue_texts`. Most methods extend `TokenMethod` instead.

    A method declares what it learns in the attributes of `Stateful`, or overrides `state` and `restore`.
    """

    goal = Goal.REMOVE
    needs = Need.ENDPOINT
    # The settings that affect the result, other than those of the models and the texts. The default is all of them.
    depends_on = frozenset({*ContextSettings.model_fields, *PaperSettings.model_fields})
    uses_text_only = False  # Whether it behaves the same under every policy for logprobs and logit_bias.
    returns_endpoint_text = False  # Whether each text derives from one completion, and so costs a query per token.
    saves_inference = False  # Whether `state` is written to inference.npz for later runs.
    token_by_token = False  # If false, one call of `continue_texts` finishes each text.
    queries_per_token = 1.0  # An estimate, which fits the batch size to the query budget.
    key: GreenlistKey | None = None  # Set by a method that recovers the watermark key.

    def __init__(self, attack: Attack) -> None:
        self.attack, self.settings = attack, attack.settings
        self.notes: list[str] = []  # Messages for the user.

    def prepare(self, planned_tokens: int) -> None:
        """Estimate what is needed to generate `planned_tokens` tokens, which is 0 for the `infer` command."""

    def estimate_queries(self, token_count: int) -> int | None:
        """Return the queries for `prepare` and `token_count` tokens, or None unless it reads full distributions."""
        if Need.WHOLE_DISTRIBUTIONS not in self.needs:
            return None
        return round(token_count * self.attack.queries_per_distribution)

    def load_estimate(self, estimate: NamedArrays) -> bool:
        """Load a saved green-list estimate instead of calling `prepare`, and return whether it was usable."""
        return False

    def is_estimate_current(self) -> bool:
        """Check that the key has not changed. Only a method that works without logits needs to override this."""
        return True

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        """Return the token ids to append to each of the unfinished sequences in `drafts`."""
        raise NotImplementedError

    def compute_effective_logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray | None:
        """Return the [prefix, vocabulary] logits that it samples from, before temperature and top-p."""
        return None

    def get_green_scores(self) -> np.ndarray | None:
        """Return [vocabulary] scores of a fixed green list: higher for green tokens, and 0 for unobserved ones."""
        return None

    def get_summary(self) -> dict[str, Any]:
        """Return the method's fields of summary.json."""
        return {}

    def create_rng(self, sequence: GenerationState) -> np.random.Generator:
        """Return a generator that depends only on the seed and the position, so that a resumed run is identical."""
        return create_rng(self.settings.seed, GENERATION_RNG_STREAM, sequence.index, len(sequence.tokens))

    def get_token_limit(self, sequence: GenerationState) -> int:
        """Return the maximum length of `sequence.tokens`: `max_tokens`, plus the tokens of any reasoning."""
        reasoning_count = count_reasoning_tokens(self.attack.vocabulary, sequence.prompt, sequence.tokens)
        if reasoning_count == 0:
            return self.settings.max_tokens
        limit = self.get_reasoning_limit(sequence)
        return limit if reasoning_count is None else min(limit, reasoning_count + self.settings.max_tokens)

    def get_reasoning_limit(self, sequence: GenerationState) -> int:
        """Return the maximum length of a reply with reasoning, within the context length."""
        attack = self.attack
        max_length = min(
            attack.vocabulary.max_length, (attack.endpoint if attack.connection else attack.vocabulary).max_length
        )
        return min(self.settings.max_tokens + self.settings.reasoning_tokens, max_length - len(sequence.prompt))

    def sample_tokens(
        self,
        logits: np.ndarray | torch.Tensor,
        generators: Sequence[np.random.Generator],
        temperatures: Sequence[float] | None = None,
    ) -> list[int]:
        """Sample a token id from each row of the [prefix, vocabulary] `logits`, with the run's top-p.

        `temperatures` has one value for each row. The default is the run's temperature.
        """
        scaled_logits = scale_logits(logits, temperatures or [self.settings.temperature])
        probabilities = apply_top_p(scaled_logits.softmax(-1), self.settings.top_p)
        return sample_tokens(probabilities, generators).tolist()


class TokenMethod(Method):
    """Samples each token on the client. A subclass needs to override only `logits`."""

    needs = Need.CONTINUATION
    token_by_token = True

    def logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray:
        """Return the [prefix, vocabulary] logits of the next token."""
        raise NotImplementedError

    def sample_next_tokens(
        self, prefixes: Sequence[TokenIds], generators: Sequence[np.random.Generator], temperatures: Sequence[float]
    ) -> list[int]:
        return self.sample_tokens(self.logits(prefixes), generators, temperatures)

    def compute_effective_logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray | None:
        return self.logits(prefixes)

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        prefixes = [self.attack.retokenize(sequence.prompt + sequence.tokens) for sequence in drafts]
        generators, temperatures = list(map(self.create_rng, drafts)), [sequence.temperature for sequence in drafts]
        return [[token_id] for token_id in self.sample_next_tokens(prefixes, generators, temperatures)]
