import subprocess
import sys

import numpy as np
import pytest

from smoothmark_server.engine import engine as engine_module
from smoothmark_server.engine import scheduler
from smoothmark_shared.models.runner import ModelRunner
from support import ROOT, compute_reference_logits

pytestmark = pytest.mark.quick

PROMPT = [5, 6, 7, 8, 9]


def get_token_ids(sequences):
    return [sequence.token_ids for sequence in sequences]


def build_bias(token, value):
    return {"bias_ids": np.array([token]), "bias_values": np.array([float(value)])}


@pytest.mark.parametrize("scheme", ["2gram", "gumbel", "transformers", "dipmark"])
@pytest.mark.parametrize("max_tokens", [1, 12])
def test_unwatermarked_request_matches_a_server_without_a_watermark(scheme, max_tokens, start_engine):
    request = {"prompts": [PROMPT] * 12, "max_tokens": max_tokens, "logprobs": 3, "ignore_eos": True}
    baseline, engine = start_engine("none").generate_sequences(**request), start_engine(scheme)
    # The watermarked request comes first, so that its logits are in the cache.
    assert get_token_ids(engine.generate_sequences(**request)) != get_token_ids(baseline)
    for opt_out in ({"is_watermarked": False}, {"unwatermarked_tokens": max_tokens}):
        unwatermarked = engine.generate_sequences(**request, **opt_out)
        assert get_token_ids(unwatermarked) == get_token_ids(baseline)
        assert unwatermarked[0].outputs[0].top_logprobs == pytest.approx(baseline[0].outputs[0].top_logprobs, abs=1e-4)


def test_watermark_starts_after_unwatermarked_tokens(start_engine, tiny):
    [sequence] = start_engine().generate_sequences([PROMPT], 6, unwatermarked_tokens=3, logprobs=0, ignore_eos=True)
    baseline = compute_reference_logits(tiny, sequence.token_ids).log_softmax(-1)[len(PROMPT) - 1 :]
    differences = [
        abs(output.logprob - float(row[output.token_id]))
        for output, row in zip(sequence.outputs, baseline, strict=False)
    ]
    assert max(differences[:3]) < 1e-3 < 0.1 < min(differences[3:])


@pytest.mark.parametrize("temperature", [0, 1])
def test_min_tokens_suppresses_eos_and_stop_strings(temperature, start_engine):
    engine = start_engine()
    [eos_sequence] = engine.generate_sequences([PROMPT], 9, temperature=temperature, min_tokens=3, **build_bias(0, 100))
    assert (eos_sequence.token_ids[len(PROMPT) :].index(0), eos_sequence.finish_reason) == (3, "stop")
    [single_token] = engine.generate_sequences([PROMPT], 1, temperature=temperature, min_tokens=1, **build_bias(0, 100))
    assert single_token.finish_reason == "length"
    [letter_id] = engine.vocabulary.encode("x")
    [stopped] = engine.generate_sequences(
        [PROMPT], 9, temperature=temperature, min_tokens=3, stop=("xx",), **build_bias(letter_id, 100)
    )
    assert (stopped.text, stopped.finish_reason) == ("xxx", "stop")


@pytest.mark.parametrize("mode", ["processed", "unbiased", "raw"])
@pytest.mark.parametrize("config", [None, {"seeding_scheme": "lefthash"}, {"seeding_scheme": "selfhash"}])
@pytest.mark.parametrize("params", [{}, build_bias(17, 5), {"repetition_penalty": 3.0}, {"top_k": 1}])
def test_one_token_logprobs_match_the_first_position_of_a_longer_output(mode, config, params, start_engine):
    engine = start_engine("transformers" if config else "2gram", watermark_config=config, logprobs_mode=mode)
    sequences = [engine.generate_sequences([PROMPT], length, logprobs=20, **params)[0] for length in (2, 1, 1)]
    for sequence in sequences[1:]:
        assert sequence.outputs[0].top_ids == sequences[0].outputs[0].top_ids
        assert sequence.outputs[0].top_logprobs == pytest.approx(sequences[0].outputs[0].top_logprobs, abs=1e-4)
        assert "top_k" not in params or sequence.outputs[0].token_id == sequences[0].outputs[0].token_id


def test_greedy_breaks_bfloat16_ties_identically_with_and_without_the_cache(start_engine, tiny):
    runner, prompts = ModelRunner.from_pretrained(tiny, "cpu", "bfloat16"), [[token] for token in range(1, 129)]
    top_logits = runner.compute_next_logits(prompts).topk(2).values
    assert (top_logits[:, 0] == top_logits[:, 1]).any()
    engine = start_engine("none", runner)
    sampled, cached = (engine.generate_sequences(prompts, 1, temperature=0, echo=echo) for echo in (True, False))
    assert get_token_ids(cached) == get_token_ids(sampled)


def test_logprob_noise_depends_only_on_noise_seed(start_engine):
    def get_top_logprobs(**seeds):
        return (
            start_engine(logprobs_noise=0.1, **seeds)
            .generate_sequences([PROMPT], 1, logprobs=5)[0]
            .outputs[0]
            .top_logprobs
        )

    assert get_top_logprobs(seed=1) != get_top_logprobs(seed=1)
    assert (
        get_top_logprobs(noise_seed=1, seed=1)
        == get_top_logprobs(noise_seed=1, seed=2)
        != get_top_logprobs(noise_seed=2, seed=1)
    )


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_key_selection_is_independent_of_the_request_seed(max_tokens, start_engine, tiny):
    engine = start_engine(key_count=3, noise_seed=0)
    sequences = [engine.generate_sequences([PROMPT], max_tokens, seed=1, logprobs=5)[0] for _ in range(20)]
    assert {sequence.watermark for sequence in sequences} == set(engine.watermark.key_watermarks)
    for sequence in sequences:
        expected = sequence.watermark.mark([PROMPT], compute_reference_logits(tiny, PROMPT)[-1:])[0].topk(5)
        assert sequence.outputs[0].top_ids == expected.indices.tolist()


def test_preemption_does_not_change_outputs(start_engine, tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "RESERVED_OUTPUT_TOKENS", 4)
    monkeypatch.setattr(scheduler, "TIME_SLICE_TOKENS", 16)
    request = {"prompts": [PROMPT] * 6, "max_tokens": 60, "ignore_eos": True, "top_p": 0.9}
    expected, small_cache_runner = (
        get_token_ids(start_engine().generate_sequences(**request)),
        ModelRunner.from_pretrained(tiny, "cpu", cache_bytes=50_000),
    )
    assert get_token_ids(start_engine(runner=small_cache_runner).generate_sequences(**request)) == expected
    assert small_cache_runner.tokens_computed > 6 * 60 + len(PROMPT)


@pytest.mark.parametrize("cache_bytes", [None, 50_000])
def test_pipelined_steps_give_the_same_outputs(cache_bytes, start_engine, tiny, monkeypatch):
    """The small cache preempts sequences whose token is pending, and the biased EOS token ends some of them early."""
    monkeypatch.setattr(scheduler, "RESERVED_OUTPUT_TOKENS", 4)
    monkeypatch.setattr(scheduler, "TIME_SLICE_TOKENS", 8)
    requests = [
        {"prompts": [PROMPT] * 6, "max_tokens": 40, "top_p": 0.9, "logprobs": 1, **build_bias(0, 3)},
        {"prompts": [[4, 3], [2]], "max_tokens": 30, "stop": ("e",), "frequency_penalty": 1.0},
        {"prompts": [[8, 1]], "max_tokens": 1},
        {"prompts": [[8, 2]], "max_tokens": 1, "temperature": 0.5},
    ]

    def generate_outputs(engine):
        sequences = [sequence for request in requests for sequence in engine.submit_prompts(**request)]
        return [(state.token_ids, state.text, state.finish_reason) for state in engine.wait_until_finished(sequences)]

    expected = generate_outputs(start_engine(max_running=4))
    runner = ModelRunner.from_pretrained(tiny, "cpu", cache_bytes=cache_bytes, backend="static")
    assert runner.is_asynchronous
    assert generate_outputs(start_engine(runner=runner, max_running=4)) == expected
    assert {finish_reason for _, _, finish_reason in expected} == {"stop", "length"}


@pytest.mark.slow
def test_gpu_benchmark_passes_on_the_cpu():
    subprocess.run([sys.executable, ROOT / "benchmarks/gpu.py", "--device", "cpu", "--small"], check=True)


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_greedy_is_watermarked_only_if_the_scheme_declares_it(max_tokens, start_engine):
    request = {"prompts": [[token] for token in range(1, 30)], "max_tokens": max_tokens, "temperature": 0}
    baseline = get_token_ids(start_engine("none").generate_sequences(**request))
    assert get_token_ids(start_engine("gumbel").generate_sequences(**request)) == baseline
    synthid_config = {"keys": [1, 2, 3], "ngram_len": 3}
    assert (
        get_token_ids(start_engine("synthid", watermark_config=synthid_config).generate_sequences(**request))
        != baseline
    )


def test_short_prompt_finishes_during_chunked_prefill_of_long_prompts(start_engine, tiny, monkeypatch):
    monkeypatch.setattr(engine_module, "MIN_PREFILL_CHUNK", 8)
    monkeypatch.setattr(engine_module, "COST_DOUBLING_TOKENS", 64)
    engine, prompts, started_flags = start_engine("none"), [list(range(first, first + 200)) for first in (1, 2)], []
    monkeypatch.setattr(engine.runner, "max_batched_tokens", 16)
    engine.runner.clear_cache()
    with engine._condition:  # Both requests must arrive before the first step.
        long, [short] = (
            engine.submit_prompts(prompts, 2, temperature=0),
            engine.submit_prompts([PROMPT], 4, ignore_eos=True),
        )
        short.on_update = lambda: started_flags.extend(sequence.has_started for sequence in long)
    engine.wait_until_finished(long)
    assert started_flags == [False, False]
    assert [sequence.token_ids[200] for sequence in long] == [
        compute_reference_logits(tiny, ids)[-1].argmax() for ids in prompts
    ]


def test_resampling_a_recent_prompt_needs_no_forward_pass(start_engine):
    engine, request = start_engine(), {"temperature": 1.5, "top_p": 0.9}
    first = engine.generate_sequences([PROMPT] * 8, 1, **request)
    initial_count = engine.runner.tokens_computed
    assert get_token_ids(engine.generate_sequences([PROMPT] * 8, 1, **request)) == get_token_ids(first)
    assert engine.runner.tokens_computed == initial_count
    mixed_batch = engine.generate_sequences([[4, 3], *[PROMPT] * 7], 1, **request)
    assert get_token_ids(mixed_batch)[1:] == get_token_ids(first)[1:]
    assert len({sequence.token_ids[-1] for sequence in first}) > 1


def test_one_token_logits_are_stored_in_one_cache_only(start_engine):
    engine = start_engine()
    engine.generate_sequences([PROMPT], 1)
    engine.generate_sequences([[4, 3]], 1, temperature=1.5)
    assert [prompt for _, prompt in engine._one_token_cache._entries] == [tuple(PROMPT)]
    assert list(engine._raw_logits_cache._logits) == [(4, 3)]
