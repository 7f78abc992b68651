"""A model of Llama-3-8B's shape with random weights and a synthetic tokenizer, so that nothing is downloaded."""

from itertools import chain, islice, product
from string import ascii_lowercase
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

LLAMA_3_8B_SHAPE = {"vocab_size": 128_256, "intermediate_size": 14_336, "num_key_value_heads": 8}
SMALL_SHAPE = {
    "vocab_size": 42_000,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
EOS_TOKEN, EOS_TOKEN_ID = "<|end|>", 0


def save_tokenizer(directory: str, vocab_size: int) -> None:
    """Save a byte-level BPE tokenizer whose merged tokens are all short lowercase strings."""
    base_tokens = [EOS_TOKEN, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    strings = chain.from_iterable(map("".join, product(ascii_lowercase, repeat=length)) for length in (2, 3, 4))
    merged_tokens = list(islice(strings, vocab_size - len(base_tokens)))
    token_ids = {token: index for index, token in enumerate(base_tokens + merged_tokens)}
    tokenizer = Tokenizer(models.BPE(token_ids, [(token[:-1], token[-1]) for token in merged_tokens]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=EOS_TOKEN).save_pretrained(directory)


def create_random_model(directory: str, device: str, shape: dict[str, int]) -> Any:
    """Return the model in bfloat16, and save its configuration and tokenizer in `directory`."""
    config = LlamaConfig(max_position_embeddings=8192, bos_token_id=None, eos_token_id=EOS_TOKEN_ID, **shape)
    config.save_pretrained(directory)
    save_tokenizer(directory, config.vocab_size)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
