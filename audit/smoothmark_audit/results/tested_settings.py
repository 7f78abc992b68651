"""Selects the tested settings and guard policies that the advice can recommend."""

import tomllib
from dataclasses import dataclass
from itertools import chain
from typing import Any

from smoothmark_audit.guard_policies import count_restrictions
from smoothmark_audit.results.mitigations import SMOOTHMARK
from smoothmark_audit.results.model import Results, ScenarioResult
from smoothmark_audit.results.verdicts import STOPPED
from smoothmark_server.guard import GuardPolicy
from smoothmark_shared.errors import validate_model


@dataclass(frozen=True)
class MeasuredPolicy:
    policy: GuardPolicy
    scenarios: list[ScenarioResult]  # The scenarios in which the policy was tested.
    stops_removal: bool


def get_configured_settings(results: Results, index: int) -> dict[str, Any]:
    """Return the configuration of `results.settings[index]`, also in a comparison of several runs."""
    runs = results.configuration.get("runs", {"": results.configuration}).values()
    settings = list(chain.from_iterable(run.get("settings", ()) for run in runs))
    return settings[index] if index < len(settings) else {}


def get_server_dialect(results: Results) -> str | None:
    """Return the first scenario's server. A server that the audit started is smoothmark's, even behind a guard."""
    configured = get_configured_settings(results, 0)
    return SMOOTHMARK if configured and not configured.get("url") else results.settings[0].endpoint.server


def choose_measured_policy(results: Results) -> MeasuredPolicy | None:
    """Return the least restrictive policy that stopped removal, else the strictest, or None if none was tested."""
    scenarios_by_policy: dict[str, list[ScenarioResult]] = {}
    for index, scenario in enumerate(results.settings):
        attacks = results.get_scenario_sources(index, "remove")
        is_tested = attacks and not any(attack.missing_reference for attack in attacks)
        if scenario.guard and is_tested and not _adds_chat_only(results, scenario):
            scenarios_by_policy.setdefault(scenario.guard, []).append(scenario)
    if not scenarios_by_policy:
        return None
    sorted_policies = sorted(
        scenarios_by_policy, key=lambda policy_toml: count_restrictions(tomllib.loads(policy_toml))
    )
    stopping_policy = next(
        (policy_toml for policy_toml in sorted_policies if all(map(_stops_removal, scenarios_by_policy[policy_toml]))),
        None,
    )
    selected_policy = stopping_policy or sorted_policies[-1]
    values = {name: value for name, value in tomllib.loads(selected_policy).items() if name != "format_version"}
    return MeasuredPolicy(
        validate_model(GuardPolicy, values), scenarios_by_policy[selected_policy], stopping_policy is not None
    )


def find_resisting_setting(results: Results, watermark: str) -> int | None:
    """If `watermark` was removed in its first scenario, return the index of the first one in which it was not."""
    first, *others = (index for index, scenario in enumerate(results.settings) if scenario.watermark == watermark)
    outcomes = [scenario.api_removal and scenario.api_removal.outcome for scenario in results.settings]
    candidates = (index for index in others if not _adds_chat_only(results, results.settings[index]))
    resisting = next((index for index in candidates if outcomes[index] == "not removed"), None)
    return resisting if outcomes[first] == "removed" else None


def _stops_removal(scenario: ScenarioResult) -> bool:
    return scenario.api_removal is not None and scenario.api_removal.outcome in STOPPED


def _adds_chat_only(results: Results, scenario: ScenarioResult) -> bool:
    """chat_only is never advised: a client can rewrite a finished reply, and the model may lack a chat template."""
    return _is_chat_only(scenario) and not _is_chat_only(results.settings[0])


def _is_chat_only(scenario: ScenarioResult) -> bool:
    return bool(scenario.defence.get("chat_only") or tomllib.loads(scenario.guard or "").get("chat_only"))
