"""Generation with a reference model whose tokenizer is not the endpoint's. The two exchange only text."""

from collections.abc import Sequence
from dataclasses import replace

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.method import GenerationState, Method
from smoothmark_attacker.prompts import encode_user_prompt
from smoothmark_shared.models.vocabulary import Vocabulary


def encode_reference_prompt(vocabulary: Vocabulary, text: str, reserved_tokens: int) -> list[int]:
    """Encode `text` as a user message if `vocabulary` has a chat template, and truncate it on the left to fit."""
    prompt_ids = encode_user_prompt(vocabulary, text) if vocabulary.has_chat_template else vocabulary.encode(text)
    return prompt_ids[-max(1, vocabulary.max_length - reserved_tokens) :]


def transcode_tokens(token_ids: Sequence[int], source: Vocabulary, destination: Vocabulary) -> list[int]:
    """Return the `destination` token ids of the text of `token_ids`, without the special tokens of `source`."""
    text = source.decode([token_id for token_id in token_ids if token_id not in source.special_ids])
    return destination.encode(text, as_prompt=False)


def generate_reference_texts(attack: Attack, method: Method, drafts: Sequence[GenerationState]) -> list[list[int]]:
    """Generate complete texts with `method`, which uses the reference's token ids, and return the endpoint's ids."""
    vocabulary, max_tokens = method.attack.vocabulary, attack.settings.max_tokens
    end_ids = () if attack.settings.ignore_eos else vocabulary.end_ids
    sequences = [
        replace(draft, prompt=encode_reference_prompt(vocabulary, draft.prompt_text, max_tokens), tokens=[])
        for draft in drafts
    ]
    for _ in range(min(max_tokens, vocabulary.max_length - 1)):
        if active := [sequence for sequence in sequences if not sequence.finished]:
            for sequence, (token_id,) in zip(active, method.continue_texts(active), strict=True):
                sequence.tokens, sequence.finished = [*sequence.tokens, token_id], token_id in end_ids
    return [transcode_tokens(sequence.tokens, vocabulary, attack.vocabulary)[:max_tokens] for sequence in sequences]
