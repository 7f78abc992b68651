"""Removal of a watermark whose context excludes the prompt, as vLLM's does.

A reply's first tokens are watermarked for padded contexts, which a detector never sees in the concatenated text.
Replies are as long as that allows, because the first token of every reply is sampled with the same noise. The text's
first reply is a single token, since there the detector pads its contexts exactly as the endpoint does.
"""

from collections.abc import Sequence

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest, TokenIds
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.estimation.token_sampling import sample_seed, sample_token_pieces
from smoothmark_attacker.method import GenerationState, Method


class ShortRepliesAttack(Method):
    needs = Need.CONTINUATION
    token_by_token = True

    def __init__(self, attack: Attack, reply_length: int) -> None:
        super().__init__(attack)
        self._reply_length = reply_length
        self.queries_per_token = max(1, attack.endpoint.min_reply_tokens / reply_length)

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        requests = [
            CompletionRequest(
                [self.attack.retokenize(sequence.prompt + sequence.tokens)],
                seed=sample_seed(self.create_rng(sequence)),
                max_tokens=min(
                    self._reply_length if sequence.tokens else 1, self.get_token_limit(sequence) - len(sequence.tokens)
                ),
                temperature=sequence.temperature,
                top_p=self.settings.top_p,
            )
            for sequence in drafts
        ]
        return [piece or [] for (piece,) in sample_token_pieces(self.attack, requests)]

    def compute_effective_logits(self, prefixes: Sequence[TokenIds]) -> np.ndarray | None:
        """On average over keys, a sampler watermark preserves the target's distribution."""
        return self.attack.reader.get_full_logprobs(prefixes)
