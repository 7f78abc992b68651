import numpy as np
import pytest
import torch

from smoothmark_server.engine.logprob_policy import LogprobPolicy
from smoothmark_server.engine.one_token_cache import OneTokenCache
from smoothmark_server.engine.sampler import Sampler
from smoothmark_server.engine.sequence import SamplingParams, SequenceState
from smoothmark_server.policy import ApiPolicy
from smoothmark_server.watermarks import WATERMARKS, WatermarkParams
from smoothmark_server.watermarks.gumbel import Gumbel

VOCAB_SIZE, PROMPT = 3001, [5, 2999, 17, 4, 260, 31]
LOGITS = 2 * torch.randn(1, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))
POLICY = LogprobPolicy(ApiPolicy())


def create_request(watermark, seed, bias_ids, bias_value):
    params = SamplingParams(1, bias_ids=np.array(bias_ids), bias_values=np.full(len(bias_ids), float(bias_value)))
    sequence = SequenceState(0, PROMPT, params, seed)
    sequence.watermark = watermark
    return [sequence]


@pytest.mark.parametrize(
    ("name", "config", "bias_values"),
    [
        ("gumbel", {}, [-100, 3, 30]),
        ("vllm", {"skip_first_tokens": False, "algorithm": "dual_key_gumbel", "alpha": 0.5}, [-100, 3, 30]),
        ("textseal", {"ngram": 3}, [-100, 3, 30]),
        ("synthid", {}, [-100, 3, 30]),
        ("synthid", {"keys": [1, 2, 3], "ngram_len": 3}, [30]),
        ("synthid", {"keys": [1, 2, 3], "ngram_len": 3, "hash_function": "deepmind", "top_k": 40}, [-100, 3, 30]),
    ],
)
def test_cached_probe_matches_the_sampler_without_a_vocabulary_pass(name, config, bias_values):
    scheme, rng = WATERMARKS.load_class(name), np.random.default_rng(0)
    watermark = scheme(WatermarkParams(VOCAB_SIZE, 2**62 + 11, options=scheme.Options(**config)))
    cache, first_request = OneTokenCache(VOCAB_SIZE, POLICY, 2**20), create_request(watermark, 0, [1], 0)
    entries = cache.add_entries(first_request, LOGITS)
    cache.sample_outputs(first_request, entries)
    top_ids = LOGITS[0].topk(400).indices.numpy()
    for seed in range(30):
        request = watermark, seed, rng.choice(top_ids, rng.integers(1, 300), replace=False), rng.choice(bias_values)
        expected = Sampler(POLICY, {0}).sample_outputs(create_request(*request), LOGITS)
        assert cache.try_sample_sparse(create_request(*request), entries) == expected


def test_overridden_steer_is_not_bypassed():
    class ConstantGumbel(Gumbel):
        def steer(self, tokens, generated, probabilities):
            return (torch.arange(VOCAB_SIZE) == 77).float()

    request = create_request(ConstantGumbel(WatermarkParams(VOCAB_SIZE, 1)), 0, [1], 30)
    cache = OneTokenCache(VOCAB_SIZE, POLICY, 2**20)
    assert cache.sample_outputs(request, cache.add_entries(request, LOGITS))[0].token_id == 77
    assert Sampler(POLICY, {0}).sample_outputs(request, LOGITS)[0].token_id == 77
