"""The baselines of `gpu.py`, in tokens per second: transformers' unwatermarked `generate`, and the hardware limit."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from random_models import EOS_TOKEN_ID

LIMIT_STEPS = 30


class Round(NamedTuple):
    """One request from each client. Their completions have equal lengths, so `generate` computes no padding."""

    prompts: list[list[int]]
    max_tokens: int


def measure_generate_rate(model: Any, rounds: Sequence[Round], padded_length: int = 0, **options: Any) -> float:
    """Run each round as one batch. Prompts are padded on the left, to at least `padded_length`."""
    options |= {"do_sample": True, "top_p": 0.9, "top_k": 0, "pad_token_id": EOS_TOKEN_ID}
    seconds = 0.0
    for prompts, max_tokens in rounds:
        length = max(padded_length, *map(len, prompts))
        input_ids = torch.tensor([[EOS_TOKEN_ID] * (length - len(ids)) + ids for ids in prompts], device=model.device)
        lengths, start = {"max_new_tokens": max_tokens, "min_new_tokens": max_tokens}, time.perf_counter()
        model.generate(input_ids, attention_mask=(input_ids != EOS_TOKEN_ID).long(), **lengths, **options).cpu()
        seconds += time.perf_counter() - start
    return sum(len(prompts) * max_tokens for prompts, max_tokens in rounds) / seconds


def measure_matmul_limit(model: Any, batch_size: int) -> float:
    """Time only the matrix products of a decode step. On a GPU they run in a CUDA graph."""
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    inputs = {layer.in_features: layer.weight.new_empty(batch_size, layer.in_features).normal_() for layer in layers}

    def multiply_all() -> Tensor:
        return [layer(inputs[layer.in_features]) for layer in layers][-1]

    output, run_step = multiply_all(), multiply_all
    if output.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = multiply_all()
        run_step = graph.replay
        run_step()
    output[0, 0].item()
    start = time.perf_counter()
    for _ in range(LIMIT_STEPS):
        run_step()
    output[0, 0].item()  # Waits for the device.
    return LIMIT_STEPS * batch_size / (time.perf_counter() - start)
