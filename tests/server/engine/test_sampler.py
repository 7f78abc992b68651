import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_server.engine import pending_outputs
from smoothmark_server.engine.logprob_policy import LogprobPolicy
from smoothmark_server.engine.sampler import Sampler
from smoothmark_server.engine.sequence import SamplingParams, SequenceState
from smoothmark_server.policy import ApiPolicy
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.models.sampling import create_rng, sample_tokens
from support import KEY, create_watermark, load_vocabulary

pytestmark = pytest.mark.quick

PARAMS = st.builds(
    SamplingParams,
    max_tokens=st.just(9),
    temperature=st.sampled_from([0, 0.5, 1.0, 1.7]),
    top_k=st.sampled_from([-1, 0, 1, 5, 400, 10_000]),
    top_p=st.sampled_from([0.3, 0.9, 1.0]),
    min_p=st.sampled_from([0.0, 0.1, 1.0]),
    repetition_penalty=st.sampled_from([0.5, 1.0, 2.0]),
    logprobs=st.sampled_from([None, 0, 3]),
)
SAMPLER = Sampler(LogprobPolicy(ApiPolicy()), {0})


def create_sequence(index, params, watermark):
    sequence = SequenceState(index, list(range(index + 1, 100)), params, seed=3)
    sequence.watermark = watermark
    return sequence


def compute_transformers_logits(sequence, logits, watermark_processor):
    params, processors = (
        sequence.params,
        [transformers.RepetitionPenaltyLogitsProcessor(sequence.params.repetition_penalty)],
    )
    if params.temperature:
        processors.append(transformers.TemperatureLogitsWarper(params.temperature))
        processors.append(transformers.TopKLogitsWarper(params.top_k if params.top_k > 0 else len(logits)))
        processors += [transformers.TopPLogitsWarper(params.top_p), transformers.MinPLogitsWarper(params.min_p)]
    processors += [watermark_processor] if sequence.watermark else []
    return transformers.LogitsProcessorList(processors)(torch.tensor([sequence.token_ids]), logits[None])


@pytest.mark.parametrize("scheme", ["lefthash", "selfhash"])
def test_each_row_of_a_mixed_batch_is_sampled_as_in_transformers(scheme, tiny):
    config = {"seeding_scheme": scheme, "bias": 4.0}
    watermark = WatermarkSettings(watermark="transformers", watermark_config=config, key=KEY).build_watermark(
        load_vocabulary(tiny)
    )
    watermark_processor = transformers.WatermarkingConfig(**config).construct_processor(400, "cpu")

    @given(st.lists(st.tuples(PARAMS, st.sampled_from([watermark, None])), min_size=1, max_size=6), st.integers(0, 99))
    def check_batch(requests, seed):
        sequences = [create_sequence(index, *request) for index, request in enumerate(requests)]
        raw_logits = 2 * torch.randn(len(sequences), 400, generator=torch.Generator().manual_seed(seed))
        for sequence, logits, output in zip(
            sequences, raw_logits.clone(), SAMPLER.sample_outputs(sequences, raw_logits), strict=True
        ):
            expected = compute_transformers_logits(sequence, logits, watermark_processor)
            sampled_id = sample_tokens(expected.softmax(-1), [create_rng(3, sequence.index)])
            assert output.token_id == (sampled_id if sequence.params.temperature else expected.argmax())
            assert len(output.top_ids) == (sequence.params.logprobs or 0)

    check_batch()


def test_sampling_does_not_synchronize_with_the_device(tiny, monkeypatch):
    """A meta tensor has no values, so any stage that copied one to the host would raise."""
    bias = {"bias_ids": np.array([4]), "bias_values": np.array([2.0])}
    all_params = SamplingParams(9, 0.7, 0.9, 5, 0.1, **bias, repetition_penalty=1.2, min_tokens=2, logprobs=2)
    post_truncation_watermark = WatermarkSettings(watermark="transformers", key=KEY).build_watermark(
        load_vocabulary(tiny)
    )
    requests = [
        (all_params, create_watermark(tiny, "2gram")),
        (all_params, post_truncation_watermark),
        (SamplingParams(9, 0), None),
    ]
    sequences = [create_sequence(index, *request) for index, request in enumerate(requests)]
    monkeypatch.setattr(pending_outputs, "_copy_to_host", lambda tensor: tensor)
    assert SAMPLER.launch_sampling(sequences, torch.empty(3, 400, device="meta")).token_ids.shape == (3,)


@pytest.mark.parametrize("penalty", [1e-300, 1e300])
def test_extreme_repetition_penalty_gives_finite_logprobs(penalty):
    sequence = create_sequence(0, SamplingParams(9, 0.5, 0.9, repetition_penalty=penalty, logprobs=2), None)
    logits = torch.linspace(-1, 1, 400).roll(250)[None]
    logits[0, 5] = 0
    [output] = SAMPLER.sample_outputs([sequence], logits)
    assert np.isfinite([output.logprob, *output.top_logprobs]).all()
    assert (output.token_id in sequence.prompt_token_ids) == (penalty < 1)
