"""Control: the endpoint's unmodified completion. It is also the base of the methods that start from one."""

from collections.abc import Sequence
from dataclasses import replace

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.client.parsing import CompletionOutput
from smoothmark_attacker.client.reasoning import (
    UNFINISHED_REASONING_NOTE,
    count_reasoning_tokens,
    encode_reasoned_reply,
)
from smoothmark_attacker.declarations import Goal
from smoothmark_attacker.method import GenerationState, Method


class EndpointCompletion(Method):
    goal = Goal.CONTROL
    depends_on = frozenset()
    uses_text_only = returns_endpoint_text = True

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack)
        self.logit_bias: dict[int, float] = {}

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        requests = list(map(self._build_request, drafts))
        outputs = [output for (output,) in self.attack.endpoint.request_all(requests, self.settings.batch_size)]
        if self.token_by_token:
            return [output.token_ids for output in outputs]
        # Only a reply shows that the model reasons. If it was truncated, it is requested again with the higher limit.
        extended_requests = {
            row: replace(requests[row], max_tokens=limit)
            for row, (sequence, output) in enumerate(zip(drafts, outputs, strict=True))
            if not output.is_stopped
            and self._has_reasoning(sequence, output)
            and (limit := self.get_reasoning_limit(sequence)) > requests[row].max_tokens
        }
        responses = self.attack.endpoint.request_all(list(extended_requests.values()))
        for row, (output,) in zip(extended_requests, responses, strict=True):
            outputs[row] = output
        return list(map(self._get_reply_ids, drafts, outputs))

    def _has_reasoning(self, sequence: GenerationState, output: CompletionOutput) -> bool:
        return (
            bool(output.reasoning)
            or count_reasoning_tokens(self.attack.vocabulary, sequence.prompt, output.token_ids) != 0
        )

    def _get_reply_ids(self, sequence: GenerationState, output: CompletionOutput) -> list[int]:
        """Return the reply's token ids, with tags around its reasoning if the server removed them."""
        vocabulary = self.attack.vocabulary
        if not output.reasoning or count_reasoning_tokens(vocabulary, sequence.prompt, output.token_ids):
            return output.token_ids
        if output.answer:
            return encode_reasoned_reply(vocabulary, output.reasoning, output.answer)
        if UNFINISHED_REASONING_NOTE not in self.notes:
            self.notes.append(UNFINISHED_REASONING_NOTE)
        return output.token_ids[: self.settings.max_tokens]

    def _build_request(self, sequence: GenerationState) -> CompletionRequest:
        return CompletionRequest(
            [sequence.prompt],
            self.logit_bias,
            logprobs=1 if self.attack.allowances.max_logprobs else None,  # Requested only to identify the token ids.
            seed=int(self.create_rng(sequence).integers(2**31)),
            max_tokens=self.settings.max_tokens,
            temperature=sequence.temperature,
            top_p=self.settings.top_p,
            ignore_eos=self.settings.ignore_eos,
        )
