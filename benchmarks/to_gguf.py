#!/usr/bin/env python3
"""Write a SmolLM2 checkpoint as a GGUF file, so llama-server runs the same weights.

pip install gguf
to_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct smol.gguf [float32|float16|bfloat16]
llama-server -m smol.gguf --host 127.0.0.1 --port 8080
"""

import json
import sys

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

QUANTIZATION_TYPES = {
    "float32": gguf.GGMLQuantizationType.F32,
    "float16": gguf.GGMLQuantizationType.F16,
    "bfloat16": gguf.GGMLQuantizationType.BF16,
}


def interleave_rotary(weight: torch.Tensor, heads: int) -> torch.Tensor:
    """transformers keeps each head's rotary pairs in two halves; llama.cpp keeps them adjacent."""
    return weight.view(heads, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def main(name: str, path: str, dtype: str = "float32") -> None:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, config = AutoTokenizer.from_pretrained(name), model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    special = tokenizer.added_tokens_decoder
    ids = range(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in ids])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for key, weight in model.named_parameters():
        if count := heads.get(key.split(".")[-2]):
            weight = interleave_rotary(weight, count)
        # llama.cpp requires float32 normalization weights.
        quantization_type = QUANTIZATION_TYPES[dtype if weight.ndim == 2 else "float32"]
        quantized = gguf.quantize(weight.detach().numpy(), quantization_type)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), quantized, raw_dtype=quantization_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
