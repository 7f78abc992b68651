"""The official SDK against a real server."""

import asyncio

import httpx
import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from smoothmark_shared.wire import unpack_logprobs
from support import (
    SMOL,
    TARGET,
    compute_reference_logits,
    compute_watermarked_logprobs,
    create_tiny_checkpoint,
    load_vocabulary,
    start_server,
)

TOKENS_AS_IDS = {"return_tokens_as_token_ids": True}
HELLO = [{"role": "user", "content": "Name a colour."}]


@pytest.fixture(scope="module")
def create_completion(gpt2_url):
    with openai.OpenAI(base_url=gpt2_url, api_key="unused", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == [client.models.retrieve(TARGET).id]
        yield lambda **options: client.completions.create(**{"model": TARGET, "prompt": "The sky is", **options})


@pytest.fixture(scope="module")
def create_chat(smol_url):
    with openai.OpenAI(base_url=smol_url, api_key="unused", max_retries=0) as client:
        yield lambda **options: client.chat.completions.create(**{"model": SMOL, "messages": HELLO, **options})


def key_by_token_id(top):
    return {int(token_string.removeprefix("token_id:")): value for token_string, value in top.items()}


def test_batches_n_and_usage(create_completion):
    response = create_completion(
        prompt=["The sky is", "One"], n=2, max_tokens=3, seed=1, extra_body={"ignore_eos": True}
    )
    assert [(choice.index, choice.finish_reason) for choice in response.choices] == [
        (index, "length") for index in range(4)
    ]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens, response.usage.total_tokens) == (
        4,
        12,
        16,
    )
    as_ids = create_completion(
        prompt=[[464, 6766, 318], [3198]], n=2, max_tokens=3, seed=1, extra_body={"ignore_eos": True}
    )
    assert [choice.text for choice in as_ids.choices] == [choice.text for choice in response.choices]
    assert len({choice.text for choice in response.choices}) == 4


def test_echo_scores_the_prompt_under_the_watermark(create_completion):
    ids = load_vocabulary(TARGET).encode("Rain fell on the old tin roof")
    response = create_completion(prompt=ids, echo=True, logprobs=2, max_tokens=1, temperature=0)
    logprobs = response.choices[0].logprobs
    expected = [compute_watermarked_logprobs(TARGET, ids[:end])[ids[end]] for end in range(1, len(ids))]
    assert logprobs.token_logprobs[0] is logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:-1] == pytest.approx(expected, abs=1e-3)
    assert "".join(logprobs.tokens) == response.choices[0].text
    assert logprobs.text_offset == np.cumsum([0, *map(len, logprobs.tokens[:-1])]).tolist()
    assert response.usage.echo_tokens == len(ids) - 1


@pytest.mark.parametrize("mode", ["processed", "unbiased", "raw"])
def test_logprobs_mode_applies_to_cached_sampled_and_echoed_positions(mode, tiny):
    ids = [5, 6, 7]
    with start_server(tiny, "2gram", logprobs_mode=mode, max_logprobs=-1) as server:

        @given(
            st.dictionaries(st.integers(0, 399).map(str), st.floats(-100, 100), max_size=30),
            st.sampled_from([{}, {"temperature": 0}, {"top_p": 0.5, "temperature": 0.3}, {"max_tokens": 2}]),
        )
        def check_logprobs(bias, sampling):
            expected = compute_watermarked_logprobs(
                tiny, ids, "none" if mode == "raw" else "2gram", bias if mode == "processed" else {}
            )
            body = {"prompt": ids, "max_tokens": 1, "logit_bias": bias, **TOKENS_AS_IDS, **sampling}
            logprobs = server.post(**body, logprobs=5).json()["choices"][0]["logprobs"]
            top = key_by_token_id(logprobs["top_logprobs"][0])
            assert list(top.values()) == pytest.approx(expected[list(top)], abs=1e-3)
            assert sorted(top.values())[-5:] == pytest.approx(np.sort(expected)[-5:], abs=1e-3)
            assert logprobs["tokens"][0] in logprobs["top_logprobs"][0]
            full_output = server.post(**body, logprobs=-1, logprobs_format="base64").json()["choices"][0]["logprobs"]
            assert unpack_logprobs(full_output["packed"][0]) == pytest.approx(expected, abs=1e-3)

        check_logprobs()
        echoed = server.post(prompt=[*ids, 9], echo=True, logprobs=0, max_tokens=0, logit_bias={"9": 5}).json()
    expected = compute_watermarked_logprobs(
        tiny, ids, "none" if mode == "raw" else "2gram", {9: 5} if mode == "processed" else {}
    )
    assert echoed["choices"][0]["logprobs"]["token_logprobs"][-1] == pytest.approx(expected[9], abs=1e-3)


def test_cached_one_token_request_samples_correctly_without_a_forward_pass(tiny):
    bias = {"7": 5, "8": 4, "9": -100}
    with start_server(tiny) as server:
        body = {"prompt": [[1, 2]] * 250, "max_tokens": 1, "logit_bias": bias, "logprobs": 0, **TOKENS_AS_IDS}
        server.post(prompt=[1, 2], max_tokens=1)
        initial_count = server.engine.runner.tokens_computed
        choices = [choice for seed in range(8) for choice in server.post(**body, seed=seed).json()["choices"]]
        assert server.engine.runner.tokens_computed == initial_count
    token_counts = np.bincount([int(choice["logprobs"]["tokens"][0][9:]) for choice in choices], minlength=400)
    expected = np.exp(compute_watermarked_logprobs(tiny, [1, 2], bias=bias)) * len(choices)
    bins = [0, 7, 8, 9, 100, 200, 300]
    assert token_counts[9] == 0
    assert chisquare(np.add.reduceat(token_counts, bins), np.add.reduceat(expected, bins)).pvalue > 0.001


@pytest.mark.parametrize("scheme", ["synthid", "gumbel"])
def test_cached_one_token_request_applies_a_sampling_watermark(tiny, scheme):
    body = {"prompt": [[1, 2, 3, token] for token in range(10, 30)], "logprobs": 0, "seed": 5, **TOKENS_AS_IDS}
    with start_server(tiny, scheme) as server:
        responses = [server.post(**body, max_tokens=count).json()["choices"] for count in (2, 1)]
        initial_count = server.engine.runner.tokens_computed
        responses.append(server.post(**body, max_tokens=1).json()["choices"])
        assert server.engine.runner.tokens_computed == initial_count
    decoded, uncached, cached = ([choice["logprobs"]["tokens"][0] for choice in response] for response in responses)
    assert decoded == uncached == cached


def test_greedy_text_top_p_and_penalties(create_completion):
    ids = [464, 6766, 318]
    for _ in range(5):
        ids.append(int(compute_watermarked_logprobs(TARGET, ids).argmax()))
    greedy = load_vocabulary(TARGET).decode(ids[3:])
    assert create_completion(max_tokens=5, temperature=0).choices[0].text == greedy
    assert create_completion(max_tokens=5, top_p=0).choices[0].text == greedy
    options = {"max_tokens": 3, "temperature": 0, "logit_bias": {"3797": 100, "3290": 100}, "logprobs": 2}
    penalized = (
        create_completion(**options, frequency_penalty=2, presence_penalty=1, extra_body=TOKENS_AS_IDS)
        .choices[0]
        .logprobs
    )
    first = int(penalized.tokens[0][9:])
    expected = compute_watermarked_logprobs(TARGET, [464, 6766, 318, first], bias={3797: 100, 3290: 100} | {first: 97})
    assert key_by_token_id(penalized.top_logprobs[1]) == pytest.approx(
        {3797: expected[3797], 3290: expected[3290]}, abs=1e-3
    )


@settings(max_examples=12)
@given(st.integers(0, 5), st.integers(3, 40), st.integers(1, 9))
def test_stop_string_is_excluded_with_and_without_streaming(create_completion, seed, start, length):
    full = create_completion(max_tokens=12, seed=seed).choices[0].text
    stop = full[start : start + length] or "never"
    assert create_completion(max_tokens=12, seed=seed, stop=["zzz", stop]).choices[0].text == full.split(stop)[0]
    chunks = create_completion(max_tokens=12, seed=seed, stop=stop, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == full.split(stop)[0]


def test_tokens_with_identical_decodings_have_distinct_entries(create_completion):
    bias = dict.fromkeys(map(str, range(100, 120)), 80)
    assert {load_vocabulary(TARGET).decode([int(token)]) for token in bias} == {"\ufffd"}
    top = create_completion(max_tokens=1, logprobs=20, logit_bias=bias).choices[0].logprobs.top_logprobs[0]
    expected = compute_watermarked_logprobs(TARGET, [464, 6766, 318], bias=bias)
    assert top == pytest.approx(
        {load_vocabulary(TARGET).token_strings[index]: expected[index] for index in range(100, 120)}, abs=1e-3
    )
    assert "bytes:\\xa7" in top


def test_partial_utf8_tokens_keep_their_bytes_and_stream_identically(create_chat):
    token_ids = load_vocabulary(SMOL).encode("🦩")
    assert len(token_ids) > 1
    options = {"max_tokens": 12, "seed": 2, "logit_bias": dict.fromkeys(map(str, token_ids), 40), "logprobs": True}
    full_output = create_chat(**options).choices[0]
    token_byte_strings = [bytes(entry.bytes) for entry in full_output.logprobs.content]
    assert set(token_byte_strings) <= {load_vocabulary(SMOL).token_bytes[token_id] for token_id in token_ids}
    assert b"".join(token_byte_strings).decode(errors="replace") == full_output.message.content
    assert (
        "".join(chunk.choices[0].delta.content for chunk in create_chat(**options, stream=True))
        == full_output.message.content
    )


def test_extreme_settings_give_valid_json(create_completion):
    response = create_completion(max_tokens=2, temperature=0.01, logprobs=5, echo=True, logit_bias={"6766": -100})
    assert np.isfinite(response.choices[0].logprobs.token_logprobs[1:]).all()
    assert create_completion(prompt="", max_tokens=2).usage.prompt_tokens == 1


def test_padding_token_id_is_accepted_and_can_be_sampled(tmp_path):
    name = create_tiny_checkpoint("opt", tmp_path)
    with start_server(name, "none") as server:
        logprobs = server.post(prompt=[407, 3], max_tokens=1, logprobs=3, logit_bias={"405": 30, "406": 100}).json()
    assert logprobs["choices"][0]["logprobs"]["tokens"] == ["token_id:406"]
    assert "token_id:405" in logprobs["choices"][0]["logprobs"]["top_logprobs"][0]
    assert compute_reference_logits(name, [407]).shape[1] == 408


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"logit_bias": {"50257": 1}}, "logit_bias"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"logit_bias": dict.fromkeys(map(str, range(301)), 1)}, "logit_bias"),
        ({"logprobs": 21}, "logprobs"),
        ({"logprobs": -1}, "logprobs"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "x"}, "suffix"),
        ({"n": 17}, "n"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"prompt": [50257]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a"] * 257}, "prompt"),
        ({"prompt": "word " * 1100}, "prompt"),
        ({"max_tokens": 1022}, "prompt"),
    ],
)
def test_error_names_the_invalid_parameter(create_completion, options, param):
    with pytest.raises(openai.BadRequestError) as error_info:
        create_completion(**options)
    assert (error_info.value.param, error_info.value.type) == (param, "invalid_request_error")
    assert param in error_info.value.message
    assert create_completion(max_tokens=1).usage.completion_tokens == 1


def test_chat_with_logprobs_history_and_continuation(create_chat, smol_url):
    response = create_chat(max_completion_tokens=40, temperature=0, logprobs=True, top_logprobs=3)
    choice, ids = response.choices[0], load_vocabulary(SMOL).encode_chat(HELLO)
    expected = np.sort(compute_watermarked_logprobs(SMOL, ids, "2gram"))[::-1][:3]
    assert [entry.logprob for entry in choice.logprobs.content[0].top_logprobs] == pytest.approx(expected, abs=1e-3)
    assert (choice.message.role, response.usage.prompt_tokens) == ("assistant", len(ids))
    prefill_message = {"role": "assistant", "content": "".join(entry.token for entry in choice.logprobs.content[:2])}
    continuation = create_chat(
        messages=[*HELLO, prefill_message], max_tokens=38, temperature=0, extra_body={"continue_final_message": True}
    )
    assert prefill_message["content"] + continuation.choices[0].message.content == choice.message.content
    assert create_chat(messages=[*HELLO, choice.message, *HELLO], max_tokens=1).usage.prompt_tokens > len(ids)
    with pytest.raises(openai.BadRequestError, match="tools"):
        create_chat(tools=[{"type": "function", "function": {"name": "f"}}])
    with pytest.raises(openai.NotFoundError):
        create_chat(model="another")
    root = smol_url.removesuffix("/v1")
    assert httpx.post(f"{root}/tokenize", json={"messages": HELLO}).json()["tokens"] == ids
    tokens = httpx.post(f"{root}/tokenize", json={"prompt": "né 🦩"}).json()["tokens"]
    assert httpx.post(f"{root}/detokenize", json={"tokens": tokens}).json() == {"prompt": "né 🦩"}


async def test_concurrent_streams_match_sequential_responses(create_chat, smol_url):
    async with openai.AsyncOpenAI(base_url=smol_url, api_key="unused") as client:

        async def stream_chat(seed):
            options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 10, "seed": seed}
            *chunks, last = [
                chunk async for chunk in await client.chat.completions.create(model=SMOL, messages=HELLO, **options)
            ]
            assert last.choices == []
            assert chunks[0].choices[0].delta.role == "assistant"
            assert chunks[-1].choices[0].finish_reason
            return "".join(chunk.choices[0].delta.content for chunk in chunks), last.usage.completion_tokens

        concurrent = await asyncio.gather(*map(stream_chat, range(5)))
    sequential = [create_chat(max_tokens=10, seed=seed) for seed in range(5)]
    assert concurrent == [
        (response.choices[0].message.content, response.usage.completion_tokens) for response in sequential
    ]
