from itertools import count

import numpy as np
import pytest

from smoothmark_attacker import NoRoute, generate
from smoothmark_attacker.forgery import forge
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.serve import running
from smoothmark_shared.errors import InputError
from support import PROMPTS, REFERENCE, TARGET, read_json_lines, start_proxy, start_server

TEXT_ONLY_POLICY = {"logprobs_mode": "off", "max_logit_bias": 0}
OPTIONS = {"reference": REFERENCE, "max_tokens": 48, "ignore_eos": True}


def compute_mean_z(server, result):
    detections = TokenDetector(server.engine.watermark).detect_sequences([text["token_ids"] for text in result.texts])
    return np.mean([detection.z for detection in detections])


@pytest.mark.parametrize(
    ("watermark", "width", "policy", "route"),
    [
        ("2gram", None, {}, "the logits of chosen tokens"),
        pytest.param("2gram", None, {"max_logit_bias": 0}, "top logprobs", marks=pytest.mark.slow),
        pytest.param("unigram", 0, TEXT_ONLY_POLICY, "ordinary replies", marks=pytest.mark.slow),
        pytest.param("gumbel", None, TEXT_ONLY_POLICY, "drawn tokens", marks=pytest.mark.slow),
    ],
)
def test_forged_text_is_detected_within_query_budget(watermark, width, policy, route):
    with start_server(TARGET, watermark, **policy) as server:
        result = forge(PROMPTS, url=server.url, context_width=width, max_queries=3000, **OPTIONS)
        assert compute_mean_z(server, result) > 1.5  # Three standard errors above unwatermarked text.
    assert result.summary["route"].endswith(route)
    assert len(result.texts) == len(PROMPTS)
    assert result.summary["queries"] <= 3000


@pytest.mark.slow
def test_forgery_counts_completion_tokens_when_requests_cannot_set_context():
    config = {"key": 5804419326750911, "skip_first_tokens": False}
    with running(model=TARGET, watermark="vllm", watermark_config=config, **TEXT_ONLY_POLICY) as server:
        result = forge(PROMPTS[:2], url=server.url, max_queries=800, **OPTIONS)
    assert "replies" in result.summary["route"]
    assert (len(result.texts), result.summary["complete"]) == (2, True)
    assert result.summary["queries"] <= 800


def test_forgery_with_recovered_key_sends_no_generation_queries(tmp_path):
    with start_server(TARGET, "2gram") as server:  # The server uses a published key.
        generate(PROMPTS[:1], url=server.url, method="key-search", reference=REFERENCE, max_tokens=1, out=tmp_path)
        result = forge(PROMPTS, url=server.url, inference=tmp_path, **OPTIONS)
        assert compute_mean_z(server, result) > 4
    assert "generate" not in result.summary["phases"]


def test_interrupted_forgery_resumes_without_repeating_queries(tmp_path):
    options = OPTIONS | {"max_tokens": 8, "batch_size": 2, "context_width": 1}
    request_counter = count()

    def rate_limit_once(path, body, forward):
        return (429, {}, {"retry-after": 999}) if next(request_counter) == 30 else forward(body)

    with start_server(TARGET, "2gram", **TEXT_ONLY_POLICY) as server, start_proxy(server.url, rate_limit_once) as url:
        baseline = forge(PROMPTS, url=server.url, **options)
        assert forge(PROMPTS, url=url, out=tmp_path, **options).stopped
        resumed = forge(PROMPTS, url=url, out=tmp_path, **options)
    assert read_json_lines(tmp_path / "texts.jsonl") == baseline.texts
    fingerprint_queries = resumed.summary["phases"]["fingerprint"]["queries"]
    assert resumed.summary["queries"] - fingerprint_queries <= baseline.summary["queries"] + 5  # For the handshake.


def test_piggyback_replaces_few_tokens_and_keeps_watermark():
    with start_server(TARGET, "2gram", **TEXT_ONLY_POLICY) as server:
        original = generate(PROMPTS, url=server.url, method="watermarked", **OPTIONS)
        forged = forge(PROMPTS, url=server.url, method="piggyback", **OPTIONS)
        assert compute_mean_z(server, forged) > compute_mean_z(server, original) - 1
    for before, after in zip(original.texts, forged.texts, strict=True):
        assert 1 <= np.not_equal(before["token_ids"], after["token_ids"]).sum() <= 2


@pytest.mark.slow
def test_forgery_raises_no_route_without_watermark():
    with start_server(TARGET, "none") as server, pytest.raises(NoRoute, match="None of the families tested"):
        forge(PROMPTS, url=server.url, **OPTIONS)


def test_forge_rejects_removal_method():
    with pytest.raises(InputError, match="calibrated forges nothing"):
        forge(PROMPTS, method="calibrated")
