"""Removal by requesting output that the endpoint does not watermark."""

import numpy as np
import pytest

from smoothmark_attacker import NoRoute, generate
from support import PROMPTS, create_watermark, start_server

OPTIONS = {"max_tokens": 40, "ignore_eos": True, "top_p": 1}


@pytest.mark.parametrize(
    ("policy", "method", "expected_route"),
    [
        ({"allow_opt_out": True}, "calibrated", '{"watermarking":false}'),
        ({"unmarked_tokens": 2}, "calibrated", "one token at a time"),
        ({"unmarked_greedy": True}, "ask", "temperature 0"),
    ],
)
def test_opt_out_removes_the_watermark_at_one_query_per_token(tiny, policy, method, expected_route):
    with start_server(tiny, delta=4, **policy) as server:
        result = generate(PROMPTS, url=server.url, reference=tiny, method=method, **OPTIONS)
    token_ids = np.unique([token_id for text in result.texts for token_id in text["token_ids"]])
    assert expected_route in result.summary["route"]
    assert result.summary["phases"]["generate"]["queries"] == result.summary["tokens"] == 160
    assert create_watermark(tiny).green_list(())[token_ids].mean() < 0.75  # Watermarked text has 0.98.


def test_endpoint_without_an_opt_out_raises_no_route(tiny):
    with start_server(tiny) as server, pytest.raises(NoRoute, match="no opt-out"):
        generate(PROMPTS, url=server.url, reference=tiny, method="ask", **OPTIONS)
