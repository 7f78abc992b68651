"""The conditions of `--fail-on`. A gate passes only on evidence, so "inconclusive" and "not tested" both fail it."""

from collections.abc import Callable, Sequence

from smoothmark_audit.results.answers import build_answers, list_unapplied_edits
from smoothmark_audit.results.model import Results, Standing, Topic
from smoothmark_shared.errors import InputError

Gate = Callable[[Results, int], list[str]]  # Returns the reasons for which the scenario at that index fails.


def _require_good(topic: Topic) -> Gate:
    return lambda results, index: [
        answer.sentence
        for answer in build_answers(results, index)
        if answer.topic == topic and answer.standing != "good"
    ]


def _reject_standing(standing: Standing) -> Gate:
    return lambda results, index: [
        f"{answer.question} {answer.sentence}"
        for answer in build_answers(results, index)
        if answer.standing == standing
    ]


def _check_edits(results: Results, index: int) -> list[str]:
    return _require_good("editing")(results, index) or [
        f"Not tested: the edit {name} changed too few words. Leave it out of --edits if it does not suit the language."
        for name in list_unapplied_edits(results.settings[index])
    ]


def _check_opt_outs(results: Results, index: int) -> list[str]:
    endpoint = results.settings[index].endpoint
    if endpoint.opt_outs is None:
        return ["Not tested: the audit did not look for opt-outs."]
    reasons = [f"A client can opt out: {description}." for description in endpoint.opt_outs]
    return reasons + [f"Not shown to be closed: {description}." for description in endpoint.opt_outs_untested]


def _check_key(results: Results, index: int) -> list[str]:
    scenario = results.settings[index]
    reasons = [
        f"The {source.name} attack found the key."
        for source in results.get_scenario_sources(index)
        if source.key_confirmed
    ]
    if scenario.key_assessed is None:
        reasons.append("These results do not record whether the key was assessed. Run the audit again.")
    elif not scenario.key_assessed:
        reasons.append(f"The key was not assessed: the plug-in {scenario.watermark} does not define `weaknesses`.")
    return (scenario.weaknesses or []) + reasons


GATES: dict[str, Gate] = {
    "undetected": _require_good("detection"),
    "false-positives": _require_good("accusation"),
    "edited": _check_edits,
    "removed": _require_good("removal"),
    "forged": _require_good("forgery"),
    "opt-out": _check_opt_outs,
    "weakness": _check_key,
    "inconclusive": _reject_standing("inconclusive"),
    "not-tested": _reject_standing("not tested"),
}


def parse_gates(values: Sequence[str]) -> list[str]:
    """Parse gate names. Each of `values` may be a comma-separated list, and `any` selects every gate."""
    names = [name.strip().lower().replace("_", "-").replace(" ", "-") for value in values for name in value.split(",")]
    if unknown := [name for name in names if name not in (*GATES, "any")]:
        raise InputError(f"--fail-on does not know {unknown[0]!r}: choose from {', '.join(GATES)} or any")
    return list(GATES) if "any" in names else list(dict.fromkeys(names))


def list_gate_failures(results: Results, gates: Sequence[str]) -> list[str]:
    """List the failures of `gates`, ignoring the scenarios that `--guard` added for comparison."""
    return [
        f"{gate} ({scenario.title}): {reason}"
        for index, scenario in enumerate(results.settings)
        if not scenario.for_comparison
        for gate in gates
        for reason in GATES[gate](results, index)
    ]
