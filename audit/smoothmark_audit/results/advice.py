"""Derives the recommended changes from the measurements, in order of usefulness."""

from collections.abc import Iterator, Sequence

from smoothmark_audit.results import verdicts
from smoothmark_audit.results.answers import QUESTIONS, build_answers
from smoothmark_audit.results.deployment_effects import advise_on_deployment
from smoothmark_audit.results.mitigations import ServerChange, get_mitigation
from smoothmark_audit.results.model import Advice, Answer, Results, Standing
from smoothmark_audit.results.tested_settings import choose_measured_policy, find_resisting_setting, get_server_dialect

FIXED_LIST_REASON = (
    "One list of favoured tokens for all text can be learnt from ordinary replies, whatever the API hides. "
    "A context is harder to learn, but loses more to rewriting."
)
MAX_NARROW_CONTEXT_WIDTH = 1
TOPIC_NAMES = {"accusation": "false accusations"}


def build_advice(results: Results) -> list[Advice]:
    """Treat the first scenario as the current deployment, and the others as its alternatives."""
    return [
        *_advise_tested_settings(results),
        *select_server_changes(results).values(),
        *_advise_on_use(results),
        *advise_on_deployment(results.settings[0]),
    ]


def summarize_advice(advice: Sequence[Advice], answers: Sequence[Answer]) -> Answer:
    def build_answer(standing: Standing, outcome: str, sentence: str) -> Answer:
        return Answer(
            topic="advice", question=QUESTIONS["advice"], standing=standing, outcome=outcome, sentence=sentence
        )

    def list_topics(standing: Standing) -> str:
        return ", ".join(
            TOPIC_NAMES.get(answer.topic, answer.topic) for answer in answers if answer.standing == standing
        )

    failed, undecided, untested = list_topics("bad"), list_topics("inconclusive"), list_topics("not tested")
    untested_note = f" Not tested: {untested}." if untested else ""
    if advice:
        first, *others = (item.title[0].lower() + item.title[1:] for item in advice[:2])
        sentence = f"First {first}" + "".join(f", and then {other}" for other in others)
        return build_answer(
            "bad" if failed else "inconclusive",
            verdicts.format_count(len(advice), "thing"),
            f"{sentence}.{untested_note}",
        )
    if failed:  # The failure is in a scenario other than the first.
        return build_answer("bad", "some settings", f"Avoid the settings that failed on {failed}.{untested_note}")
    if undecided:
        return build_answer(
            "inconclusive", "unknown", f"Unknown: the audit was inconclusive on {undecided}.{untested_note}"
        )
    if untested:
        return build_answer("not tested", "unknown", f"Unknown until the rest is tested: {untested}.")
    return build_answer("good", "nothing found", "The attacks and edits that ran found nothing to change. Others may.")


def select_server_changes(results: Results) -> dict[ServerChange, Advice]:
    """Return the changes that the advised command and policy apply together."""
    scenario, endpoint = results.settings[0], results.settings[0].endpoint
    standings = {answer.topic: answer.standing for answer in build_answers(results, 0)}
    # No API setting stops an edit, so only removal through the API calls for one.
    removed = scenario.api_removal is not None and scenario.api_removal.outcome == "removed"
    forged = standings["forgery"] == "bad"
    key_found = any(source.key_confirmed for source in results.get_scenario_sources(0))
    measured_policy = choose_measured_policy(results)
    changes: dict[ServerChange, Advice] = {}

    def add_change(change: ServerChange, title: str, why: str) -> None:
        changes[change] = Advice(title=title, why=why, how=get_mitigation(change, get_server_dialect(results)))

    if endpoint.opt_outs:
        add_change(
            "opt-outs", "Close the opt-outs", f"A client can avoid the watermark: {'; '.join(endpoint.opt_outs)}."
        )
    weak_key_reasons = ["A search found the key in this audit."] * key_found + (scenario.weaknesses or [])
    fixed_list_reasons = [FIXED_LIST_REASON] * ((removed or forged) and scenario.context_width == 0)
    if weak_key_reasons and fixed_list_reasons:
        title = "Use a scheme that depends on the whole key and on the previous tokens"
        add_change("key", title, " ".join(weak_key_reasons + fixed_list_reasons))
    elif weak_key_reasons:
        add_change("key", "Use a key that cannot be guessed or searched for", " ".join(weak_key_reasons))
    elif fixed_list_reasons:
        add_change("context", "Make the watermark depend on the previous tokens", FIXED_LIST_REASON)
    # The report recommends the tested policy, so no advice may contradict it.
    policy_allows_logprobs = measured_policy and (
        measured_policy.policy.allow_logprobs or measured_policy.policy.max_logit_bias
    )
    offers_logprobs = endpoint.logprobs or endpoint.logit_bias or endpoint.logprobs is None
    if (removed or forged) and offers_logprobs and not policy_allows_logprobs:
        why = "They let a client measure the watermark. Without them attacks are less exact, but text can be enough."
        add_change("logprobs", "Stop offering logprobs and logit_bias", why)
    policy_allows_continuing = measured_policy and not (
        measured_policy.policy.no_continue and measured_policy.policy.no_token_prompts
    )
    if removed and endpoint.continues is not False and not policy_allows_continuing:
        why = "A client that can ask for one token after any text can keep the watermark out of what it assembles."
        add_change("continuation", "Make it harder to build a reply token by token", why)
    if forged:
        add_change("keys", "Do not take a flag as proof that your model wrote a text", "The watermark was forged.")
    return changes


def _advise_tested_settings(results: Results) -> Iterator[Advice]:
    """For each watermark that was removed, recommend the first other scenario in which it was not."""
    for watermark in dict.fromkeys(scenario.watermark for scenario in results.settings):
        if (index := find_resisting_setting(results, watermark)) is not None:
            scenario = results.settings[index]
            assert scenario.removal and scenario.api_removal
            yield Advice(
                title=f"Serve {watermark} as in “{scenario.name}”",
                why=f"No attack on the API removed it in that setting: of the closest one, {scenario.api_removal.why}.",
                how=f"Even there, {scenario.removal.why}."
                if scenario.removal.outcome == "removed"
                else "Another attack may still do it.",
            )


def _compare_context_widths(context_width: int | None) -> str:
    if context_width is not None and context_width <= MAX_NARROW_CONTEXT_WIDTH:
        return "Its context is already narrow. A wider one is harder to forge, but loses more to rewriting."
    return (
        "A context of 0 or 1 tokens loses less to rewriting, but is easier to learn and forge. Narrow it only if a "
        "missed text costs you more than a false accusation."
    )


def _advise_on_use(results: Results) -> Iterator[Advice]:
    """Advise on what no server setting covers: interpreting the detector's verdicts, and further audits."""
    scenario = results.settings[0]
    standings = {answer.topic: answer.standing for answer in build_answers(results, 0)}
    if standings["accusation"] == "bad":
        yield Advice(
            title="Set the detector's threshold on human text",
            why="It flagged more human texts than its stated rate allows.",
            how="Give detect such texts with --calibrate. Until then, act on none of its verdicts.",
        )
    if standings["removal"] == "bad":
        yield Advice(
            title="Do not take an unflagged text as proof that your model did not write it",
            why="The watermark was removed.",
            how="No API setting prevents that: a client can rewrite even a whole chat reply with its own model.",
        )
    if standings["detection"] in ("bad", "inconclusive") or standings["editing"] == "bad":
        yield Advice(
            title="Judge only longer texts, or strengthen the watermark",
            why="The watermark was weak in texts of this length, or did not survive an edit.",
            how=f"A larger δ or a higher temperature strengthens it. {_compare_context_widths(scenario.context_width)}",
        )
    if undecided := [topic for topic in ("editing", "removal", "forgery") if standings[topic] == "inconclusive"]:
        yield Advice(
            title="Audit more texts",
            why=f"The audit was inconclusive on {' and '.join(undecided)}.",
            how="Raise --max-texts, and --max-queries if a budget ran out.",
        )
    if any(source.missing_reference for source in results.get_scenario_sources(0) if source.goal != "control"):
        yield Advice(
            title="Audit again with a model that has your tokenizer",
            why="The attacks that read the watermark token by token were not tested.",
            how="Pass the smallest model of your model's family as --reference.",
        )
    if scenario.endpoint.opt_outs is None and set(standings.values()) == {"good"}:
        yield Advice(
            title="Test the opt-outs",
            why="Whether a client can ask for unwatermarked text was not tested.",
            how="Audit again with --opt-outs.",
        )
