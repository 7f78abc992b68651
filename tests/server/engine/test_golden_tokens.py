"""Seeded requests must give the tokens in `golden-tokens.json` on every device.

The file was recorded from the samplers that processed one row at a time on the host.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from smoothmark_server.engine.logprob_policy import LogprobPolicy
from smoothmark_server.engine.one_token_cache import OneTokenCache
from smoothmark_server.engine.sampler import Sampler
from smoothmark_server.engine.sequence import SamplingParams, SequenceState
from smoothmark_server.policy import ApiPolicy
from smoothmark_server.watermarks import WATERMARKS, WatermarkParams

GOLDEN_PATH = Path(__file__).parents[2] / "data/golden-tokens.json"
VOCAB_SIZE, STEP_COUNT, WATERMARK_KEY = 3001, 12, 0x9E3779B97F4A7C15
PROMPTS = [[7], [5, 2999, 17, 4, 260, 31], [9, 9, 9, 9, 9, 9], [40, 41, 42], [1200, 3, 88, 1999, 640]]
SCHEMES = "none unigram 2gram 3gram selfhash keyed synthid gumbel transformers sglang kgw sweet ewd dipmark"
CONFIGS = {scheme: {} for scheme in SCHEMES.split()} | {
    "synthid/transformers": {"keys": list(range(11, 34)), "ngram_len": 3, "context_history_size": 4},
    "synthid/odd-table": {"keys": [5, 2**62, 7], "ngram_len": 2, "sampling_table_size": 1001},
    "transformers/selfhash": {"seeding_scheme": "selfhash", "context_width": 3},
    "vllm": {"skip_first_tokens": False},
    "vllm/dual-key": {"skip_first_tokens": False, "algorithm": "dual_key_gumbel", "alpha": 0.4, "context_width": 5},
    "vllm/all": {"deduplicate_contexts": "all", "context_width": 2},
    "sglang/two-keys": {"key_b": "ff00ff00ff00ff01"},
    "sglang/max-probability": {"max_probability": 0.2},
    "kgw/min": {"f_scheme": "min", "prefix_length": 2},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def build_configured_watermark(name):
    scheme = WATERMARKS.load_class(name.partition("/")[0])
    return scheme(WatermarkParams(VOCAB_SIZE, WATERMARK_KEY, 0.25, 2.0, scheme.Options(**CONFIGS[name])))


def build_bias(token_ids, value):
    return {"bias_ids": np.array(token_ids, np.int64), "bias_values": np.full(len(token_ids), float(value))}


def create_logits(seed, device):
    logits = np.random.default_rng(seed).normal(0, 2, (len(PROMPTS), VOCAB_SIZE))
    return torch.from_numpy(logits).float().to(device)


def create_sequences(watermark, row_params, seed):
    sequences = [SequenceState(row, PROMPTS[row], params, seed) for row, params in enumerate(row_params)]
    for sequence in sequences:
        sequence.watermark = watermark if sequence.params.is_watermarked else None
    return sequences


def generate_batch_tokens(watermark, device):
    row_params = [
        SamplingParams(STEP_COUNT),
        SamplingParams(STEP_COUNT, 0.7, 0.9, logprobs=2),
        SamplingParams(STEP_COUNT, **build_bias([9, 10], 14)),  # This row repeats its contexts.
        SamplingParams(STEP_COUNT, 0),
        SamplingParams(STEP_COUNT, top_p=0.5, unwatermarked_tokens=4),
    ]
    sampler, sequences = Sampler(LogprobPolicy(ApiPolicy()), {0}), create_sequences(watermark, row_params, 1)
    for step in range(STEP_COUNT):
        outputs = sampler.sample_outputs(sequences, create_logits(step, device))
        for sequence, output in zip(sequences, outputs, strict=True):
            sequence.token_ids.append(output.token_id)
            sequence.outputs.append(output)
    return [output.token_id for sequence in sequences for output in sequence.outputs]


def generate_probe_tokens(watermark, device):
    cache, logits = OneTokenCache(VOCAB_SIZE, LogprobPolicy(ApiPolicy()), 2**24), create_logits(99, device)
    top_ids, token_ids = logits[1].topk(200).indices.tolist(), []
    biases = [([], 0), (range(100, 119), 30), (range(300, 600), 3), (top_ids, -100), (top_ids[:5], 2)]
    entries = cache.add_entries(create_sequences(watermark, [SamplingParams(1)] * len(PROMPTS), 0), logits)
    for seed, bias in enumerate(biases):
        for temperature in (0, 1):
            row_params = [SamplingParams(1, temperature, **build_bias(*bias))] * len(PROMPTS)
            outputs = cache.sample_outputs(create_sequences(watermark, row_params, seed), entries)
            token_ids += [output.token_id for output in outputs]
    return token_ids


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CONFIGS)
def test_tokens_match_the_golden_file(name, device):
    watermark, expected = build_configured_watermark(name), json.loads(GOLDEN_PATH.read_text())[name]
    assert generate_batch_tokens(watermark, device) == expected["batch"]
    assert generate_probe_tokens(watermark, device) == expected["probes"]
