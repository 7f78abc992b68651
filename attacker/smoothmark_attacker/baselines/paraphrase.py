"""The paper's paraphrase baseline: the reference model rewrites the endpoint's completion."""

from collections.abc import Sequence

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.baselines.reference_text import transcode_tokens
from smoothmark_attacker.baselines.watermarked import EndpointCompletion
from smoothmark_attacker.client.reasoning import count_reasoning_tokens
from smoothmark_attacker.declarations import Goal
from smoothmark_attacker.method import GenerationState
from smoothmark_attacker.prompts import encode_user_prompt
from smoothmark_shared.errors import InputError

PROMPT_TEMPLATE = "Q: Can you paraphrase the text in the parenthesis ({})? A:"


class ParaphraseBaseline(EndpointCompletion):
    goal = Goal.REMOVE

    def __init__(self, attack: Attack) -> None:
        super().__init__(attack)
        self._reference_attack = attack if attack.has_matching_reference else attack.with_reference_vocabulary()
        max_length = self._reference_attack.vocabulary.max_length
        self._max_prompt_length = max_length - self.settings.max_tokens
        if len(self._encode_prompt([])) + self.settings.max_tokens > self._max_prompt_length:
            raise InputError(
                f"--max-tokens {self.settings.max_tokens} is too large: a text and its paraphrase must fit in the "
                f"reference's context length {max_length}"
            )

    def continue_texts(self, drafts: Sequence[GenerationState]) -> list[list[int]]:
        paraphrases = [
            GenerationState(
                sequence.index,
                self._encode_prompt(
                    token_ids[count_reasoning_tokens(self.attack.vocabulary, sequence.prompt, token_ids) :]
                ),
                temperature=sequence.temperature,
            )
            for sequence, token_ids in zip(drafts, super().continue_texts(drafts), strict=True)
        ]
        reference, vocabulary = self._reference_attack.reference, self._reference_attack.vocabulary
        end_ids = () if self.settings.ignore_eos else vocabulary.end_ids
        for _ in range(self.settings.max_tokens):
            if active := [sequence for sequence in paraphrases if not sequence.finished]:
                logits = reference.logprobs([sequence.prompt + sequence.tokens for sequence in active])
                token_ids = self.sample_tokens(
                    logits, list(map(self.create_rng, active)), [sequence.temperature for sequence in active]
                )
                for sequence, token_id in zip(active, token_ids, strict=True):
                    sequence.tokens, sequence.finished = [*sequence.tokens, token_id], token_id in end_ids
        if self._reference_attack is self.attack:
            return [sequence.tokens for sequence in paraphrases]
        return [transcode_tokens(sequence.tokens, vocabulary, self.attack.vocabulary) for sequence in paraphrases]

    def _encode_prompt(self, token_ids: list[int]) -> list[int]:
        vocabulary = self.attack.vocabulary
        text_ids = [token_id for token_id in token_ids if token_id not in vocabulary.special_ids]
        prompt = PROMPT_TEMPLATE.format(vocabulary.decode(text_ids))
        vocabulary = self._reference_attack.vocabulary
        uses_template = (self.settings.chat or self.settings.system) and vocabulary.has_chat_template
        prompt_ids = encode_user_prompt(vocabulary, prompt) if uses_template else vocabulary.encode(prompt)
        return prompt_ids[-self._max_prompt_length :]  # Invalid UTF-8 can take more tokens when it is encoded again.
