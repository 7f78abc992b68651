"""Sample next tokens from the endpoint, using only the text of its completions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import SEED_RANGE, CompletionRequest
from smoothmark_attacker.client.parsing import CompletionOutput
from smoothmark_attacker.client.token_strings import REPLACEMENT_CHARACTER

MAX_CHARACTER_TOKENS = 4  # A UTF-8 character has at most four bytes.
VOTE_EXPONENT = 0.75  # A token sampled n times has the weight n^(1 + VOTE_EXPONENT), which trims the tail like top-p.
MIN_REFERENCE_PROBABILITY = 1e-3  # Smaller reference probabilities are poor estimates of the target's.
TokenPiece = list[int]  # One sample: a single token, or the several tokens of one character.


def sample_seed(generator: np.random.Generator) -> int:
    return int(generator.integers(SEED_RANGE))


def sample_token_pieces(attack: Attack, requests: Sequence[CompletionRequest]) -> list[list[TokenPiece | None]]:
    """Return [request, prefix] pieces, with None where a completion ends in an incomplete character.

    All incomplete characters decode to U+FFFD, so a request that returns mostly those is repeated with a larger
    `max_tokens`.
    """
    pieces = [
        [
            None if completion.text.endswith(REPLACEMENT_CHARACTER) else _get_sampled_ids(attack, completion)
            for completion in completions
        ]
        for completions in attack.endpoint.request_all(requests)
    ]
    retried = {index: requests[index] for index, row in enumerate(pieces) if 2 * row.count(None) > len(row)}
    longer = [
        replace(request, max_tokens=request.max_tokens + MAX_CHARACTER_TOKENS - 1) for request in retried.values()
    ]
    for index, completions in zip(retried, attack.endpoint.request_all(longer), strict=True):
        pieces[index] = [_truncate_piece(attack, completion, requests[index].max_tokens) for completion in completions]
    return pieces


def sample_by_vote(pieces: Sequence[TokenPiece], weights: np.ndarray, generator: np.random.Generator) -> TokenPiece:
    """Sample one of `pieces` by its weight, favoring those whose first token occurs repeatedly."""
    votes = Counter(piece[0] for piece in pieces)
    weights = weights * np.array([votes[piece[0]] ** VOTE_EXPONENT for piece in pieces])
    return pieces[generator.choice(len(pieces), p=weights / weights.sum())]


def _truncate_piece(attack: Attack, completion: CompletionOutput, min_length: int) -> TokenPiece:
    """Return the first `min_length` tokens, extended to the next character boundary."""
    tokens = _get_sampled_ids(attack, completion)
    boundaries = (
        length
        for length in range(min_length, len(tokens))
        if not attack.vocabulary.decode(tokens[:length]).endswith(REPLACEMENT_CHARACTER)
    )
    return tokens[: next(boundaries, len(tokens))]


def _get_sampled_ids(attack: Attack, completion: CompletionOutput) -> TokenPiece:
    """Return the token ids, including the end-of-sequence token, which a completion's text omits."""
    has_ended = completion.is_stopped or not completion.token_ids
    return [*completion.token_ids, min(attack.vocabulary.end_ids)] if has_ended else completion.token_ids
