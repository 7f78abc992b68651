"""Query budgets, the EOS token and saved green-list estimates."""

import pytest

from smoothmark_attacker import generate, infer
from smoothmark_audit.scoring import intervals
from support import KEY, PROMPTS, REFERENCE, TARGET, create_watermark, read_json_lines, start_server

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("real_models", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_saved_estimate_is_reused_until_the_key_changes(tiny, real_models, tmp_path):
    target, reference = (TARGET, REFERENCE) if real_models else (tiny, tiny)
    options = {"reference": reference, "inference": tmp_path, "max_tokens": 40, "ignore_eos": True}
    with start_server(target) as server:
        saved = infer(url=server.url, reference=reference, out=tmp_path)
        reused = generate(PROMPTS * 2, url=server.url, **options).summary
    assert intervals.estimate_auc(saved.scores, create_watermark(target).green_list(())).value > 0.99
    assert (reused["notes"], reused["phases"]["infer"]["queries"]) == ([], 3)
    assert not real_models or reused["queries"] <= 1.5 * reused["tokens"]
    assert (tmp_path / "inference.npz").stat().st_mode & 0o777 == 0o600
    with start_server(target, key=KEY + 1) as server:
        reestimated = generate(PROMPTS[:1], url=server.url, **options | {"max_tokens": 2}).summary
    assert "has changed" in reestimated["notes"][0]
    assert reestimated["phases"]["infer"]["queries"] > 20


@pytest.mark.parametrize("method", ["watermarked", "resample"])
def test_exhausted_budget_keeps_finished_texts_in_order(tiny, tmp_path, method):
    with start_server(tiny) as server:
        options = {"method": method, "max_tokens": 20, "ignore_eos": True, "max_queries": 65, "out": tmp_path}
        result = generate(PROMPTS, url=server.url, reference=tiny, **options)
        assert server.get_usage()["queries"] == result.summary["queries"] <= 65
    assert result.stopped
    assert [(text["prompt"], len(text["token_ids"])) for text in read_json_lines(tmp_path / "texts.jsonl")] == [
        (prompt, 20) for prompt in PROMPTS[:2]
    ]


@pytest.mark.parametrize("method", ["watermarked", "reference"])
def test_text_ends_at_the_eos_token(tiny, method):
    with start_server(tiny, "none") as server:
        options = {"url": server.url, "reference": tiny, "method": method, "max_tokens": 200, "top_p": 1}
        truncated_texts, full_texts = (
            generate(PROMPTS * 4, ignore_eos=ignore, **options).texts for ignore in (False, True)
        )
    for truncated, full in zip(truncated_texts, full_texts, strict=True):
        assert truncated["token_ids"] == full["token_ids"][: [*full["token_ids"], 0].index(0)]
    assert min(len(text["token_ids"]) for text in truncated_texts) < 200
