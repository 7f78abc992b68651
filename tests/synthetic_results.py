"""Audit results from synthetic metrics."""

import numpy as np
from scipy.special import ndtri

from smoothmark_audit.results.conclusions import derive_conclusions
from smoothmark_audit.results.metrics import Estimate, SourceResult, ThresholdResult
from smoothmark_audit.results.model import Results, ScenarioResult
from smoothmark_audit.scoring import intervals


def build_source_result(mean, texts=8, goal="remove", share=(0.95, 0.85, 1.05), spread=1, **fields):
    """Build a result whose z-scores are normal around `mean`. Texts are flagged at 1%, the rate of format 2."""
    z = mean + spread * ndtri((np.arange(texts) + 0.5) / max(texts, 1))
    estimates = {
        "excess_z": intervals.estimate_mean(z) if share else None,
        "detector_z": intervals.estimate_mean(z),
        "ppr": intervals.estimate_proportion((z > 2.33).tolist()),
        "ppr_two_sided": intervals.estimate_proportion((abs(z) > 2.58).tolist()),
        "target_share": Estimate(value=share[0], low=share[1], high=share[2], n=texts) if share and texts else None,
    }
    available_estimates = {name: estimate for name, estimate in estimates.items() if estimate}
    costs = {"queries": 900, "queries_computed": False, "queries_per_token": 1, "cost": 0, "ledger": {}, "seconds": 1}
    base_fields = {
        "name": goal,
        "setting": 0,
        "goal": goal,
        "status": "complete",
        "texts": texts,
        "tokens": 100 * texts,
    }
    return SourceResult(
        **base_fields | costs | {name: estimate.value for name, estimate in available_estimates.items()} | fields,
        intervals=available_estimates,
    )


def build_results(*attacks_by_scenario, control=6, watermarks=(), **fields):
    threshold = ThresholdResult(z=2.33, two_sided=(-2.58, 2.58), basis="nominal", texts=0, tokens_each=100)
    common_fields = {
        "watermark": "2gram",
        "delta": 2,
        "offset": None,
        "control": build_source_result(control, goal="control"),
    }
    scenario_overrides = fields.pop("each", [{}] * len(attacks_by_scenario))
    settings = [
        ScenarioResult(**{"name": f"s{index}", "threshold": threshold} | common_fields | fields | overrides)
        for index, overrides in enumerate(scenario_overrides)
    ]
    sources = [
        attack.model_copy(update={"setting": index})
        for index, attacks in enumerate(attacks_by_scenario)
        for attack in attacks
    ]
    metadata = {"configuration": {"watermarks": watermarks}, "versions": {}, "revisions": {}}
    return derive_conclusions(Results(title="", settings=settings, sources=sources, **metadata))


NO_ROUTE = build_source_result(0, 0, status="no route", reason="no logprobs")
