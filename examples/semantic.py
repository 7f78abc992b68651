"""A semantic watermark: the meaning of the previous sentence selects the green list of the current one.

The sentence's MiniLM embedding is hashed by random hyperplanes, as in SemStamp (arXiv 2310.03991), so rewording it
often leaves the list unchanged. Few lists exist, so one key biases the p-value on human text, which an audit measures.

    smoothmark audit --watermark examples/semantic.py:Semantic
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from pydantic import Field
from scipy.stats import binom
from transformers import AutoModel, AutoTokenizer

from smoothmark import ExternalWatermark, WatermarkOptions, WatermarkParams

EMBEDDING_MODEL, EMBEDDING_SIZE = "sentence-transformers/all-MiniLM-L6-v2", 384
SENTENCE_END = re.compile(rb"[.!?\n]")


@cache
def load_embedder() -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(EMBEDDING_MODEL), AutoModel.from_pretrained(EMBEDDING_MODEL).eval()


@lru_cache(4096)
@torch.inference_mode()
def embed_sentence(sentence: str) -> np.ndarray:
    tokenizer, model = load_embedder()
    return model(**tokenizer(sentence, truncation=True, return_tensors="pt")).last_hidden_state[0].mean(0).numpy()


class Semantic(ExternalWatermark):
    class Options(WatermarkOptions):
        hash_bits: int = Field(3, ge=1, le=8)  # More bits give more lists, and are less robust to rewording.

    def __init__(self, params: WatermarkParams) -> None:
        super().__init__(params)
        rng, bit_count = np.random.default_rng(abs(params.key)), self.options.hash_bits
        self.hyperplanes = rng.normal(size=(bit_count, EMBEDDING_SIZE))
        # The last list is for a reply's first sentence, since the detector does not see the prompt.
        self.green_lists = rng.random((2**bit_count + 1, params.vocab_size), np.float32) < params.gamma

    def list_buckets(self, token_ids: list[int]) -> list[int]:
        """Return the index of the green list of each token, and then of the next token."""
        vocabulary, buckets, start = self.params.vocabulary, [-1], 0
        for end, token_id in enumerate(token_ids, 1):
            bucket = buckets[-1]
            if SENTENCE_END.search(vocabulary.token_bytes[token_id]):
                if sentence := vocabulary.decode(token_ids[start:end]).strip():
                    signs = self.hyperplanes @ embed_sentence(sentence) > 0
                    bucket = int(np.packbits(signs, bitorder="little")[0])
                start = end
            buckets.append(bucket)
        return buckets

    def create_logits_processor(self, rng: np.random.Generator) -> Callable[..., torch.Tensor]:
        prompt_length = None

        def add_bias(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            nonlocal prompt_length
            prompt_length = prompt_length or input_ids.shape[1]
            bucket = self.list_buckets(input_ids[0, prompt_length:].tolist())[-1]
            return scores + self.params.delta * torch.from_numpy(self.green_lists[bucket])

        return add_bias

    def compute_p_value(self, token_ids: list[int]) -> float:
        pairs = set(zip(self.list_buckets(token_ids), token_ids, strict=False))
        return binom.sf(sum(self.green_lists[pair] for pair in pairs) - 1, len(pairs), self.params.gamma)
