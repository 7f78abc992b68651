"""A run's output directory and its query budget."""

import numpy as np
import pytest

from smoothmark_attacker import BudgetExhausted, generate, recover
from smoothmark_shared.errors import InputError
from smoothmark_shared.storage import lock_directory
from support import PROMPTS, compute_watermarked_logprobs, load_vocabulary, start_server

pytestmark = pytest.mark.quick


def test_output_directory_rejects_other_settings_and_concurrent_runs(tiny, tmp_path):
    with start_server(tiny) as server:
        options = {"url": server.url, "reference": tiny, "method": "resample", "max_tokens": 5, "out": tmp_path}
        with pytest.raises(InputError, match="too long"):
            generate(PROMPTS, **options | {"max_tokens": 999})
        first = generate(PROMPTS, **options)
        second = generate(PROMPTS, **options)
        assert second.texts == first.texts
        assert second.summary["phases"]["generate"] == first.summary["phases"]["generate"]
        stored = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
        for prompts, change, expected_field in ((PROMPTS, {"seed": 1}, "seed"), (PROMPTS[:1], {}, "prompts")):
            with pytest.raises(InputError, match=rf"other settings \({expected_field}\)"):
                generate(prompts, **options | change)
        with lock_directory(tmp_path), pytest.raises(InputError, match="another run"):
            generate(PROMPTS, **options)
        assert server.get_usage()["queries"] == second.summary["queries"]
        assert generate(PROMPTS, **options | {"seed": 1, "out": None}).texts != first.texts
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == stored


def test_budget_is_never_exceeded_and_a_larger_one_resumes(tiny, tmp_path):
    with start_server(tiny) as server:
        options = {"url": server.url, "reference": tiny, "out": tmp_path}
        with pytest.raises(BudgetExhausted):
            recover(PROMPTS, max_queries=60, **options)
        assert server.get_usage()["queries"] <= 60
        expected = [
            compute_watermarked_logprobs(tiny, prompt_ids) for prompt_ids in load_vocabulary(tiny).encode_all(PROMPTS)
        ]
        result = recover(PROMPTS, **options)
        assert np.abs(result.logprobs - expected).max() < 1e-3
        assert result.summary["phases"]["fingerprint"]["queries"] == 112
        assert server.get_usage()["queries"] - 112 < 115
