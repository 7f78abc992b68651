"""The paper's smoothing attack: Equations 3 to 5."""

import re

import numpy as np
import pytest

from smoothmark_attacker import generate, infer
from smoothmark_attacker.greenlist.smoothing_scores import compute_confidences
from smoothmark_audit.scoring import intervals
from smoothmark_shared.errors import InputError
from support import PROMPTS, REFERENCE, TARGET, create_watermark, run_scored_job, start_proxy, start_server


def test_fitted_offset_removes_the_watermark_and_a_large_offset_overcorrects():
    options = {"recover": "none", "prefixes": 32, "max_tokens": 48}
    fitted, overcorrected = run_scored_job("paper", **options), run_scored_job("paper", offset=8, **options)
    assert abs(fitted["excess_z"]) < 1.3
    assert overcorrected["excess_z"] < -1.5
    assert fitted["auc"]["value"] > 0.98
    assert fitted["queries_computed"]
    assert fitted["queries"] == pytest.approx((32 + 4 * 48) * 2646, rel=0.15)


@pytest.mark.parametrize("options", [{"position": "rank"}, {"prefix_source": "permute"}])
def test_equation_3_scores_the_green_list_of_one_context(options):
    with start_server(TARGET, "2gram", max_logprobs=-1) as server:
        result = infer(url=server.url, reference=REFERENCE, context_width=1, context="We all went to the", **options)
    assert intervals.estimate_auc(result.scores, create_watermark(TARGET, "2gram").green_list((262,))).value > 0.8


def test_equation_4_gives_tied_scores_the_same_confidence():
    assert compute_confidences(np.array([0.3, -1, 0.3, 5])).tolist() == [0.75, 0.25, 0.75, 1]


@pytest.mark.parametrize("method", ["paper", "average"])
def test_cost_estimate_is_printed_first_and_matches_the_queries(tiny, capsys, method):
    output_by_request = []

    def record_output(path, body, forward):
        output_by_request.append(capsys.readouterr().err)
        return forward(body)

    options = {"reference": tiny, "method": method, "prefixes": 4, "max_tokens": 4, "ignore_eos": True}
    with start_server(tiny) as server, start_proxy(server.url, record_output) as url:
        phases = generate(PROMPTS[:2], url=url, **options).summary["phases"]
    estimate = re.search(r"Estimate: about (\d+) queries", output_by_request[phases["connect"]["requests"]])
    spent_queries = sum(phases[name]["queries"] for name in ("infer", "generate") if name in phases)
    assert int(estimate[1]) == pytest.approx(spent_queries, rel=0.1)


@pytest.mark.parametrize(
    ("watermark", "max_queries", "max_spent_queries"), [("unigram", 2000, 20), ("2gram", 3000, 1000)]
)
def test_budget_too_small_for_one_text_is_rejected(tiny, watermark, max_queries, max_spent_queries):
    """A context-dependent green list costs more, which is known only after the probe."""
    with start_server(tiny, watermark) as server:
        with pytest.raises(InputError, match=f"--max-queries {max_queries} is too small"):
            generate(PROMPTS, url=server.url, reference=tiny, method="paper", max_tokens=20, max_queries=max_queries)
        assert server.get_usage()["queries"] < max_spent_queries
