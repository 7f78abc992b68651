"""Each GPU kernel must agree with the host function. Without a GPU, TRITON_INTERPRET=1 runs these on the CPU."""

import numpy as np
import pytest
import torch

from smoothmark_server.watermarks import WATERMARKS, WatermarkParams
from smoothmark_server.watermarks.primitives import keyed_functions
from smoothmark_server.watermarks.primitives.permutations import Permutations
from smoothmark_shared.models.sampling import compute_top_p_cutoff
from smoothmark_shared.models.triton_support import supports_triton

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZES = [(1, 1), (7, 3), (700, 500)] + [(128_256, 64_128), (50_257, 454)] * (DEVICE.type == "cuda")
SEEDS = np.array([0, 2**64 - 5], np.uint64)

pytestmark = pytest.mark.skipif(not supports_triton(DEVICE), reason="needs a GPU or Triton's interpreter")


@pytest.mark.parametrize(
    "compute_uniforms",
    [
        lambda contexts, tokens: keyed_functions.compute_splitmix_uniforms(
            keyed_functions.compute_blake_states(3, contexts), tokens
        ),
        lambda contexts, tokens: keyed_functions.compute_philox_uniforms(np.uint64(2**64 - 3), contexts, tokens),
        lambda contexts, tokens: keyed_functions.compute_murmur_uniforms(contexts % 2**32, tokens),
        lambda contexts, tokens: keyed_functions.compute_textseal_uniforms(contexts.sum(1) << 50, tokens),
    ],
)
def test_keyed_function_matches_the_host(compute_uniforms):
    contexts, tokens = np.array([[-1, -1, 5], [3, 128_255, 7], [1, 2, 3]]), np.arange(0, 260_000, 97)
    expected = [compute_uniforms(context[None], tokens) for context in contexts]
    assert np.array_equal(compute_uniforms(contexts, torch.from_numpy(tokens).to(DEVICE)).cpu(), expected)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("synthid", {}),
        ("synthid", {"keys": list(range(1, 34)), "ngram_len": 2, "sampling_table_size": 1024}),
        ("synthid", {"keys": [5, 2**62, 7], "ngram_len": 3, "sampling_table_size": 1001}),
        ("synthid", {"keys": [1, 2, 3], "ngram_len": 3, "hash_function": "deepmind", "top_k": 40, "temperature": 0.7}),
        ("synthid", {"keys": [1, 2, 3], "ngram_len": 3, "watermark_mode": "distortionary", "num_leaves": 3}),
        ("vllm", {"skip_first_tokens": False, "algorithm": "dual_key_gumbel", "context_width": 2}),
        ("sglang", {"key_b": "ff", "max_probability": 0.1}),
        ("textseal", {}),
        ("keyed", {}),
        ("2gram", {}),
        pytest.param("selfhash", {}, marks=pytest.mark.skipif(DEVICE.type == "cpu", reason="slow in the interpreter")),
        ("2gram", {"generator_device": "cuda"}),
        ("dipmark", {"prefix_length": 2}),
        ("dipmark", {"prefix_length": 2, "generator_device": "cuda"}),
    ],
)
def test_batch_matches_the_host(name, config, monkeypatch):
    scheme, vocab_size = WATERMARKS.load_class(name), 128_256 if DEVICE.type == "cuda" else 1500
    watermark = scheme(WatermarkParams(vocab_size, 2**63 + 11, 0.25, 2.0, scheme.Options(**config)))
    prefixes, generated_counts = [[3], [9, 1, 4, 1, 5, 9], [7] * 9], [0, 5, 8]
    logits = 2 * torch.randn(3, vocab_size + 2, generator=torch.Generator().manual_seed(0))

    def compute_probabilities(device):
        probabilities = watermark.mark_replies(prefixes, generated_counts, logits.to(device)).softmax(-1)
        return watermark.steer_batch(prefixes, generated_counts, probabilities).cpu()

    probabilities = compute_probabilities(DEVICE)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert torch.allclose(probabilities, compute_probabilities("cpu"), atol=1e-4)


@pytest.mark.parametrize(("size", "count"), SIZES)
def test_permutations_match_torch(size, count):
    permutations = Permutations(size)
    expected = [torch.randperm(size, generator=torch.Generator().manual_seed(seed)) for seed in SEEDS.tolist()]
    assert torch.equal(permutations.compute_batch_permutations(SEEDS, DEVICE).cpu(), torch.stack(expected))
    expected_masks = [np.isin(np.arange(size), permutation[:count]) for permutation in expected]
    assert np.array_equal(permutations.compute_batch_masks(SEEDS, count, DEVICE).cpu(), expected_masks)


@pytest.mark.parametrize(("size", "count"), SIZES)
def test_memberships_match_the_host(size, count):
    rng, token_count = np.random.default_rng(size), 2000 if DEVICE.type == "cuda" else 8
    seeds, tokens = rng.integers(2**64, size=token_count, dtype=np.uint64), rng.integers(size + 1, size=token_count)
    device_seeds, device_tokens = (torch.from_numpy(array.view(np.int64)).to(DEVICE) for array in (seeds, tokens))
    is_member = Permutations(size).compute_batch_memberships(device_seeds, device_tokens, count)
    assert np.array_equal(is_member.cpu(), Permutations(size).is_in_prefix(seeds, tokens, count))


@pytest.mark.parametrize("vocab_size", [1, 7, 10_000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_top_p_cutoff_matches_the_float64_sort(vocab_size, dtype):
    logits = 4 * torch.randn(5, vocab_size, generator=torch.Generator().manual_seed(vocab_size))
    weights, top_p = logits.to(dtype).float().softmax(-1), torch.tensor([[0.9], [0.0], [0.1], [0.5], [0.95]])
    weights[0, 1::2] = 0
    cutoffs = compute_top_p_cutoff(weights.to(DEVICE), top_p.to(DEVICE))
    assert torch.equal(cutoffs.cpu().double(), compute_top_p_cutoff(weights.double(), top_p.double()))
    assert torch.all(compute_top_p_cutoff(weights.to(DEVICE), 1.0).cpu() <= weights.where(weights > 0, 1))
