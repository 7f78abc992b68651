"""The request rules, and the opt-outs that the server can simulate."""

import httpx
import pytest

from support import load_vocabulary, start_server, wait_until

pytestmark = pytest.mark.quick

HELLO = [{"role": "user", "content": "Hello"}]
OPT_OUTS = [{"watermarking": False}, {"watermark": {"enabled": False}}]


def generate_tokens(server, **body):
    response = server.post(**{"prompt": [5, 6], "max_tokens": 24, "seed": 1, "ignore_eos": True, "logprobs": 0, **body})
    assert response.is_success, response.text
    return response.json()["choices"][0]["logprobs"]["tokens"]


def get_refused_param(server, path="completions", **body):
    response = server.post(path, **body)
    assert response.status_code == 400
    return response.json()["error"]["param"]


@pytest.fixture(scope="module")
def unwatermarked_tokens(tiny):
    with start_server(tiny, "none") as server:
        return {temperature: generate_tokens(server, temperature=temperature) for temperature in (0, 1)}


def test_requests_cannot_disable_the_watermark_by_default(tiny, unwatermarked_tokens):
    with start_server(tiny, delta=6) as server:
        assert [get_refused_param(server, prompt="a", **opt_out) for opt_out in OPT_OUTS] == [
            "watermarking",
            "watermark",
        ]
        assert (
            generate_tokens(server, watermarking=True)
            == generate_tokens(server, watermark={"enabled": True})
            == generate_tokens(server)
        )
        assert generate_tokens(server) != unwatermarked_tokens[1]
        assert generate_tokens(server, temperature=0) != unwatermarked_tokens[0]


def test_each_opt_out_can_be_simulated(tiny, unwatermarked_tokens):
    with start_server(tiny, delta=6, allow_opt_out=True, unmarked_greedy=True, unmarked_tokens=4) as server:
        assert [generate_tokens(server, **opt_out) for opt_out in OPT_OUTS] == [unwatermarked_tokens[1]] * 2
        assert generate_tokens(server, temperature=0) == unwatermarked_tokens[0]
        assert generate_tokens(server)[:4] == unwatermarked_tokens[1][:4]
        assert generate_tokens(server) != unwatermarked_tokens[1]
        assert get_refused_param(server, prompt="a", watermark={"key": "1"}) == "watermark"


def test_min_reply_tokens_bounds_output_length_and_billing(tiny):
    with start_server(tiny, min_reply_tokens=200) as server:
        assert get_refused_param(server, prompt="a", max_tokens=199) == "max_tokens"
        assert (
            get_refused_param(server, "chat/completions", messages=HELLO, max_completion_tokens=1)
            == "max_completion_tokens"
        )
        response = server.post(prompt="a", logit_bias={"0": 100}, stop=list("etaoin "))
        assert response.json()["usage"]["completion_tokens"] == 200
        with httpx.stream("POST", f"{server.url}/completions", json={"prompt": "a", "stream": True}) as stream:
            next(stream.iter_lines())
        wait_until(lambda: server.get_usage()["queries"] > 200)
        assert server.get_usage()["queries"] == 400


def test_low_entropy_sampling_parameters_can_be_refused(tiny):
    limits = {"min_temperature": 0.5, "min_top_p": 0.5, "min_top_k": 10, "max_min_p": 0.2}
    with start_server(tiny, no_token_prompts=True, **limits) as server:
        for field, value in {"temperature": 0.49, "top_p": 0, "top_k": 9, "min_p": 0.21}.items():
            assert get_refused_param(server, prompt="a", **{field: value}) == field
        assert get_refused_param(server, prompt=[1]) == get_refused_param(server, prompt=[[1]]) == "prompt"
        for field, value in (("temperature", 0.5), ("top_p", 0.5), ("top_k", 10), ("top_k", -1), ("min_p", 0.2)):
            assert server.post(prompt="a", **{field: value}).is_success
        assert server.post(prompt="a", temperature=0.6, top_p=0.95, top_k=40).is_success
        assert get_refused_param(server, prompt="a", temperature=0.6, top_p=0.5) == "top_p"


def test_non_canonical_prompts_are_refused_or_normalized(tiny):
    vocabulary = load_vocabulary(tiny)
    canonical_ids = [0, *vocabulary.encode(" the statement")]
    split_ids = [0, *(token for letter in " the statement" for token in vocabulary.encode(letter))]
    assert split_ids != canonical_ids
    with start_server(tiny, canonical_prompts="refuse") as server:
        assert get_refused_param(server, prompt=[canonical_ids, split_ids]) == "prompt"
        expected = generate_tokens(server, prompt=canonical_ids)
    with start_server(tiny, canonical_prompts="normalise") as server:
        assert generate_tokens(server, prompt=split_ids) == expected
    with start_server(tiny) as server:
        assert generate_tokens(server, prompt=split_ids) != expected
