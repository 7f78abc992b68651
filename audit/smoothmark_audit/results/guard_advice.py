"""Builds the guard policy and the command that apply the advice, and states how far they were tested."""

import json
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from smoothmark_audit.guard_policies import ADVISED_MIN_REPLY_TOKENS
from smoothmark_audit.results.advice import select_server_changes
from smoothmark_audit.results.mitigations import SMOOTHMARK, ServerChange
from smoothmark_audit.results.model import GuardAdvice, Results
from smoothmark_audit.results.output_files import POLICY_FILE
from smoothmark_audit.results.tested_settings import (
    MeasuredPolicy,
    choose_measured_policy,
    find_resisting_setting,
    get_configured_settings,
    get_server_dialect,
)
from smoothmark_server.guard import GuardPolicy
from smoothmark_server.policy import RequestRules
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared import defaults
from smoothmark_shared.errors import InputError, validate_model

ADVISED_SCHEME = {"watermark": "keyed", "watermark_config": {"context_width": 2}}
ADVISED_KEY_COUNT = 4
# The server settings that the command retains. The others are policy rules, or simulate weaknesses.
RETAINED_DEFENSES = (
    *("key_count", "logprobs_decimals", "logprobs_noise", "canonical_prompts"),
    *("rate_limit", "quota", "quota_period"),
)
MODEL_PLACEHOLDER, KEY_ARGUMENT = "MODEL", '--key "$SMOOTHMARK_KEY"'


def build_guard_advice(results: Results) -> GuardAdvice:
    changes, measured = select_server_changes(results), choose_measured_policy(results)
    resisting_index = find_resisting_setting(results, results.settings[0].watermark)
    base_index = resisting_index or 0
    if measured is None:
        policy = _tighten_policy(GuardPolicy(), results.settings[base_index].defence)
        if changes.keys() & {"opt-outs", "continuation"}:
            policy = _tighten_policy(policy, {"min_reply_tokens": ADVISED_MIN_REPLY_TOKENS})
        sentence = "This policy was not tested. Add --guard to the audit to test one."
    else:
        policy, sentence = measured.policy, _describe_measured_policy(measured)
        if any(scenario.endpoint.opt_outs for scenario in measured.scenarios):
            policy = _tighten_policy(policy, dict(GuardPolicy(min_reply_tokens=ADVISED_MIN_REPLY_TOKENS)))
            sentence += " A client could still opt out under it, so it is tightened here, and that was not tested."
    if not (changes or measured or resisting_index):
        command = None
    elif get_server_dialect(results) == SMOOTHMARK:
        command = _format_serve_command(results, base_index, policy, changes)
    else:
        upstream = get_configured_settings(results, 0).get("url") or defaults.URL
        command = shlex.join(["smoothmark", "guard", "--upstream", upstream, "--policy", POLICY_FILE])
    tested_text = measured.scenarios[0].guard if measured and policy == measured.policy else None
    return GuardAdvice(policy=tested_text or policy.to_toml(), sentence=sentence, command=command)


def _describe_measured_policy(measured: MeasuredPolicy) -> str:
    name = measured.scenarios[0].name
    outcomes = {scenario.api_removal.outcome for scenario in measured.scenarios if scenario.api_removal}
    if not measured.stops_removal:
        result = "the watermark was still removed" if "removed" in outcomes else "the result was inconclusive"
        sentence = f"No policy that was tried stopped the attacks. Under this one, the strictest (“{name}”), {result}."
    elif "not tested" in outcomes:
        sentence = (
            f"This is the least restrictive policy tried (“{name}”) under which no attack removed the watermark, "
            "but only because none of ours had a route. That does not show that none exists."
        )
    else:
        sentence = f"This is the least restrictive policy tried (“{name}”) under which the removal attacks failed."
    if any(scenario.forgery and scenario.forgery.outcome == "forged" for scenario in measured.scenarios):
        sentence += " Forgery still worked under it."
    return sentence


def _tighten_policy(policy: GuardPolicy, rules: Mapping[str, Any]) -> GuardPolicy:
    """Return `policy` with each request rule at the stricter of its value and the value in `rules`."""
    stricter = {
        name: (min if name.startswith(("max_", "allow_")) else max)(getattr(policy, name), rules[name])
        for name in (*RequestRules.model_fields, "allow_logprobs")
        if name in rules and name != "max_logprobs"  # For max_logprobs, -1 is the least strict value.
    }
    return policy.model_copy(update=stricter)


def _format_serve_command(results: Results, index: int, policy: GuardPolicy, changes: Collection[ServerChange]) -> str:
    """Format the command that serves scenario `index` with `changes` and with the request rules of `policy`."""
    scenario, configured = results.settings[index], get_configured_settings(results, index)
    model = next(filter(None, map(configured.get, ("target", "served_model", "tokenizer"))), MODEL_PLACEHOLDER)
    watermark_settings: dict[str, Any] = {
        "watermark": scenario.watermark,
        "watermark_config": configured.get("watermark_config"),
    }
    watermark_settings |= {name: configured.get(name) for name in ("gamma", "delta")}
    watermark_settings = ADVISED_SCHEME if "key" in changes or "context" in changes else watermark_settings
    flags = {"model": model} | watermark_settings | {name: scenario.defence.get(name) for name in RETAINED_DEFENSES}
    if "keys" in changes:
        flags["key_count"] = max(ADVISED_KEY_COUNT, scenario.defence.get("key_count", 1))
    flags |= {name: getattr(policy, name) for name, default in RequestRules() if getattr(policy, name) != default}
    if not policy.allow_logprobs:
        flags |= {"logprobs_mode": "off", "logprobs_decimals": None, "logprobs_noise": None}
    arguments = ["smoothmark", "serve"]
    for name, value in flags.items():
        if value is not None and value != {}:
            text = json.dumps(value) if isinstance(value, dict) else str(value)
            arguments += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
    return shlex.join(arguments) + (f" {KEY_ARGUMENT}" if _implies_published_key(watermark_settings) else "")


def _implies_published_key(watermark_settings: Mapping[str, Any]) -> bool:
    """Results hold a configuration without its key, and some schemes then use their project's default key."""
    with suppress(InputError):  # The scheme's plug-in may not be installed.
        return validate_model(
            WatermarkSettings, {name: watermark_settings[name] for name in ("watermark", "watermark_config")}
        ).has_key
    return False
