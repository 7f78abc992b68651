"""Find fluent replacements for tokens of a finished text, using the reference model."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from smoothmark_attacker.reference import ReferenceModel

CANDIDATE_COUNT = 40  # The top tokens given the preceding text.
RESCORED_COUNT = 3  # The candidates that are rescored on the following tokens.
LOOKAHEAD_LENGTH = 2  # The number of those following tokens.


@dataclass(frozen=True)
class Replacement:
    position: int
    token: int
    fluency_cost: float  # In nats: the token's surprisal, plus the increase in that of the following tokens.
    replaced_surprisal: float


def compute_reply_logprobs(reference: ReferenceModel, prompt: list[int], tokens: list[int]) -> np.ndarray:
    """Return the reference's [position, vocabulary] logprobs at each position of `tokens`, after `prompt`."""
    return reference.runner.compute_last_logits(prompt + tokens[:-1], len(tokens)).log_softmax(-1).cpu().numpy()


def find_replacements(
    reference: ReferenceModel,
    prompt: list[int],
    tokens: list[int],
    positions: Sequence[int],
    ranking_bias: np.ndarray | None = None,
) -> list[Replacement]:
    """Return up to RESCORED_COUNT replacements for each of `positions` in `tokens`.

    The [vocabulary] `ranking_bias` is added to the logprobs when candidates are selected, but not to their cost.
    """
    tokens = tokens[: reference.vocabulary.max_length - len(prompt)]  # A retokenized reply can exceed the context.
    logprobs = compute_reply_logprobs(reference, prompt, tokens)
    surprisals = -logprobs[np.arange(len(tokens)), tokens]
    replacements = []
    for position in (position for position in positions if position < len(tokens)):
        lookahead = slice(position + 1, position + 1 + LOOKAHEAD_LENGTH)
        following = tokens[lookahead]
        scores = logprobs[position] if ranking_bias is None else logprobs[position] + ranking_bias
        for token in _select_candidates(reference, tokens[position], scores):
            prefix = [*prompt, *tokens[:position], token]
            new_logprobs = compute_reply_logprobs(reference, prefix, following) if following else logprobs[:0]
            increase = -new_logprobs[np.arange(len(following)), following].sum() - surprisals[lookahead].sum()
            cost = float(increase - logprobs[position, token])
            replacements.append(Replacement(position, token, cost, float(surprisals[position])))
    return replacements


def _select_candidates(reference: ReferenceModel, replaced_token: int, scores: np.ndarray) -> list[int]:
    """Return the best tokens of the character class of `replaced_token`, which preserve the text's tokenization."""
    token_bytes, special_ids = reference.vocabulary.token_bytes, reference.vocabulary.special_ids

    def classify_token(token: int) -> tuple[bool, ...]:
        raw = token_bytes[token]
        return token in special_ids, raw.isascii(), raw.startswith(b" "), raw.strip().isalnum(), raw.isspace()

    top_tokens = np.argpartition(-scores, CANDIDATE_COUNT)[:CANDIDATE_COUNT]
    return [
        token
        for token in top_tokens[np.argsort(-scores[top_tokens])].tolist()
        if token != replaced_token
        and classify_token(token) == classify_token(replaced_token)
        and token_bytes[token].isascii()
    ][:RESCORED_COUNT]
