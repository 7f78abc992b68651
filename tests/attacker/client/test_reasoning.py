"""A chat endpoint whose reasoning parser moves a reply's first tokens out of `content`."""

import numpy as np
import pytest

from smoothmark_attacker import generate, recover
from smoothmark_attacker.client.parsing import ResponseParser
from smoothmark_attacker.client.token_strings import TokenIdResolver
from support import PROMPTS, load_vocabulary, start_proxy, start_server


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_results_equal_those_without_a_reasoning_parser(tiny, field):
    def move_to_reasoning(path, body, forward):
        status, response, headers = forward(body)
        for choice in response.get("choices", ()):
            choice["message"] |= {field: choice["message"]["content"], "content": None}
        return status, response, headers

    with start_server(tiny, chat_only=True) as server, start_proxy(server.url, move_to_reasoning) as url:
        urls, options = (server.url, url), {"reference": tiny, "max_tokens": 6}
        expected, actual = (recover(PROMPTS[:1], url=endpoint_url, **options).logprobs for endpoint_url in urls)
        assert np.abs(actual - expected).max() < 1e-3
        expected, actual = (
            generate(PROMPTS, url=endpoint_url, method="watermarked", **options).texts for endpoint_url in urls
        )
        assert actual == expected


@pytest.mark.parametrize(
    ("generated_text", "reasoning", "content"),
    [("<think>", None, None), ("<think>\nIt is", "It is", None), ("<think>a</think>\n\nthe end", "a", "the end")],
)
def test_dropped_delimiters_are_restored_from_the_logprobs(tiny, generated_text, reasoning, content):
    ids = load_vocabulary(tiny).encode(generated_text, as_prompt=False)
    entries = [{"token": f"token_id:{token}", "logprob": -1.0} for token in ids]
    choice = {"index": 0, "message": {"reasoning": reasoning, "content": content}, "logprobs": {"content": entries}}
    (output,) = ResponseParser(load_vocabulary(tiny), TokenIdResolver(load_vocabulary(tiny))).parse_outputs(
        {"choices": [choice]}, 1, ()
    )
    assert (output.text, output.token_ids) == (generated_text, ids)
