"""Tiny random checkpoints with the padding, chat template and special tokens of published model families."""

import torch
from tokenizers import AddedToken
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from support import GQA_OPTIONS, TINY_CONFIG

# The assistant branch has the behavior of Qwen3's template: the final message always gets a `<think>` block.
QWEN3_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' and loop.last %}"
    "{% set parts = m.content.split('</think>') %}"
    "{% set reasoning = parts[0].split('<think>')[-1] if parts | length > 1 else '' %}"
    "{{ '<think>\\n' + reasoning.strip('\\n') + '\\n</think>\\n\\n' + parts[-1].lstrip('\\n') }}"
    "{% else %}{{ m.content }}{% endif %}{{ '<|end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TEXT_OPTIONS = TINY_CONFIG | GQA_OPTIONS | {"head_dim": 8, "initializer_range": 0.15}
TOKEN_OPTIONS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}


def create_family_checkpoint(
    tiny, directory, family, vocab_size=400, special_tokens=(), template=None, seed=0, vision=None, **options
):
    """Save a checkpoint whose tokenizer has the 400 tokens of `tiny`, followed by `special_tokens`."""
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    tokenizer.add_tokens([AddedToken(token, special=True) for token in special_tokens])
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(directory)
    options = TEXT_OPTIONS | TOKEN_OPTIONS | {"vocab_size": vocab_size} | options
    torch.manual_seed(seed)
    if vision:
        config = AutoConfig.for_model(family, text_config=options, vision_config=dict(vision))
        AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    else:
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **options)).save_pretrained(directory)
    return str(directory)
