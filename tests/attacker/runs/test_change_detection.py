"""Texts generated with an old key's green list are discarded, and no run starts at an unexpected cost."""

from contextlib import ExitStack, contextmanager
from itertools import count

import numpy as np
import pytest

from smoothmark_attacker import BudgetExhausted, EndpointError, NoRoute, generate, infer, recover
from support import (
    KEY,
    PROMPTS,
    compute_watermarked_logprobs,
    create_watermark,
    load_vocabulary,
    read_json_lines,
    start_proxy,
    start_server,
)

OPTIONS = {"max_tokens": 40, "batch_size": 2, "ignore_eos": True, "top_p": 1}
NEW_KEY = KEY + 1


@contextmanager
def serve_two_keys(model, uses_new_key, **policy):
    """Serve two keys at one URL. `uses_new_key(request_index, body)` selects the server for each request."""
    with ExitStack() as stack:
        old_server, new_server = (
            stack.enter_context(start_server(model, key=key, delta=4, **policy)) for key in (KEY, NEW_KEY)
        )
        request_indices = count()

        def dispatch_request(path, body, forward):
            if body is None or not uses_new_key(next(request_indices), body):
                return forward(body)
            response = new_server.post(path.removeprefix("/v1/"), **body)
            return response.status_code, response.json(), {}

        yield {"url": stack.enter_context(start_proxy(old_server.url, dispatch_request)), "reference": model}


def compute_green_fractions(model, texts, key):
    """The fraction is about 0.5 in unwatermarked text, and 0.98 in watermarked text."""
    return [create_watermark(model, key=key).green_list(())[text["token_ids"]].mean() for text in texts]


def test_key_change_during_a_run_restarts_estimation(tiny, tmp_path):
    last_prompt, changed_indices = load_vocabulary(tiny).encode(PROMPTS[-1]), []

    def is_in_second_batch(request_index, body):
        if body["prompt"][: len(last_prompt)] == last_prompt:
            changed_indices.append(request_index)
        return bool(changed_indices)

    with serve_two_keys(tiny, is_in_second_batch) as options:
        result = generate(PROMPTS, out=tmp_path, **options, **OPTIONS)
    assert result.summary["complete"]
    assert "changed" in result.summary["notes"][0]
    assert (
        max(
            compute_green_fractions(tiny, result.texts[:2], KEY)
            + compute_green_fractions(tiny, result.texts[2:], NEW_KEY)
        )
        < 0.78
    )
    assert read_json_lines(tmp_path / "texts.jsonl") == result.texts


@pytest.mark.parametrize(("budget", "policy"), [(100, {}), (-50, {}), (-20, {"max_logprobs": -1, "chat_only": True})])
def test_key_change_before_resuming_restarts_estimation(tiny, tmp_path, budget, policy):
    """A positive `budget` stops the run during estimation, and a negative one that many queries before its end."""
    is_rotated = False
    with serve_two_keys(tiny, lambda *_: is_rotated, **policy) as options:
        budget += 0 if budget > 0 else generate(PROMPTS, **options, **OPTIONS).summary["queries"]
        first = generate(PROMPTS, out=tmp_path, max_queries=budget, **options, **OPTIONS)
        is_rotated = True
        result = generate(PROMPTS, out=tmp_path, **options, **OPTIONS)
    finished_count = len(first.texts)
    assert first.stopped
    assert result.texts[:finished_count] == first.texts
    assert "changed" in result.summary["notes"][0]
    assert max(compute_green_fractions(tiny, result.texts[finished_count:], NEW_KEY)) < 0.78


def test_repeated_key_changes_stop_the_run(tiny, tmp_path):
    handshake_indices = []

    def is_after_handshake(request_index, body):
        if isinstance(body["prompt"], str):  # Only the first request of a handshake has a string prompt.
            handshake_indices.append(request_index)
        return request_index - handshake_indices[-1] > 20

    with serve_two_keys(tiny, is_after_handshake) as options, pytest.raises(EndpointError, match="keeps changing"):
        generate(PROMPTS, out=tmp_path, method="confidence", **options, **OPTIONS)
    assert not read_json_lines(tmp_path / "texts.jsonl")


def test_recovered_logprobs_come_from_one_key(tiny, tmp_path):
    is_rotated = True
    with serve_two_keys(tiny, lambda *_: is_rotated) as options:
        with pytest.raises(BudgetExhausted):
            recover(PROMPTS, out=tmp_path, max_queries=60, **options)
        is_rotated = False
        logprobs = recover(PROMPTS, out=tmp_path, **options).logprobs
    is_green = create_watermark(tiny).green_list(())
    logit_differences = logprobs - [
        compute_watermarked_logprobs(tiny, prompt_ids, "none")
        for prompt_ids in load_vocabulary(tiny).encode_all(PROMPTS)
    ]
    assert np.ptp(logit_differences - 4 * is_green, axis=1).max() < 1e-3


def test_run_that_needs_millions_of_queries_is_rejected(tiny):
    with start_server(tiny, logprobs_mode="off") as server:
        options = {"url": server.url, "reference": tiny}
        with pytest.raises(NoRoute, match="no logprobs"):
            infer(**options)
        with pytest.raises(NoRoute, match="--one-by-one"):
            infer(method="paper", **options)
        with pytest.raises(NoRoute, match="--one-by-one"):
            generate(PROMPTS, method="average", max_tokens=8, **options)
        assert server.get_usage()["queries"] < 30
    with start_server(tiny, "none") as server, pytest.raises(NoRoute, match="no green list"):
        infer(url=server.url, reference=tiny)
