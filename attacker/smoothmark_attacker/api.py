"""The attacker's commands as functions. Keyword arguments are the fields of `AttackSettings` or `ForgerySettings`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from smoothmark_attacker.attack import Attack
from smoothmark_attacker.declarations import Goal
from smoothmark_attacker.errors import BudgetExhausted
from smoothmark_attacker.forgery.settings import ForgerySettings
from smoothmark_attacker.greenlist.smoothing_scores import TokenScores
from smoothmark_attacker.method import Method
from smoothmark_attacker.probing.opt_outs import find_opt_outs, probe_opt_out_fields
from smoothmark_attacker.probing.watermark import probe_watermark
from smoothmark_attacker.prompts import PromptSource, load_prompt_rows, parse_conditions, report_overridden_settings
from smoothmark_attacker.registry import METHODS
from smoothmark_attacker.runs.change_detection import ensure_unchanged, restart_on_change
from smoothmark_attacker.runs.cost_estimate import CostEstimate
from smoothmark_attacker.runs.estimate_file import load_estimate
from smoothmark_attacker.runs.generation import GenerationLoop
from smoothmark_attacker.runs.output_directory import Run, open_run
from smoothmark_attacker.runs.recovery import LOGPROBS_FILE, load_logprobs, recover_prompts
from smoothmark_attacker.runs.texts_file import TEXTS_FILE, GeneratedText, add_columns, read_texts
from smoothmark_attacker.settings import AttackSettings
from smoothmark_attacker.strategy.inference import (
    select_fallback_method,
    select_inference_method,
    validate_inference_method,
)
from smoothmark_shared.errors import InputError, validate_model
from smoothmark_shared.progress import console
from smoothmark_shared.storage import translate_os_errors
from smoothmark_shared.text_files import TextRow


@dataclass(frozen=True)
class Recovered:
    logprobs: np.ndarray  # [prompt, vocabulary]
    summary: dict[str, Any]


@dataclass(frozen=True)
class Inferred:
    scores: np.ndarray  # [vocabulary], or empty if the method recovers a key instead of a green list.
    confidences: np.ndarray  # The same shape as `scores`.
    summary: dict[str, Any]


@dataclass(frozen=True)
class Generated:
    texts: list[GeneratedText]  # The finished texts, in input order.
    summary: dict[str, Any]
    stopped: BudgetExhausted | None = None  # Set if the query budget ran out before every text was finished.


def probe(*, out: Path | str | None = None, **options: Any) -> dict[str, Any]:
    """Return the endpoint's capabilities and the properties of its watermark."""
    with open_run("probe", validate_model(AttackSettings, options), [], out) as run:
        if not run.already_complete:
            run.details |= restart_on_change(run.connector, lambda: _probe_endpoint(run.connector.attack))
            run.mark_complete(include_opt_outs=True)
        return run.get_summary()


def recover(
    prompts: PromptSource, *, out: Path | str | None = None, prompt_field: str | None = None, **options: Any
) -> Recovered:
    """Extract the target's full-vocabulary next-token logprobs after each prompt."""
    rows = load_prompt_rows(prompts, prompt_field)
    settings = validate_model(AttackSettings, options)
    report_overridden_settings(rows, settings)
    if settings.temperature != 1 or any(parse_conditions(row).temperature not in (None, 1) for row in rows):
        console.print("The temperature is not applied: recover returns the logprobs at temperature 1.")
    with open_run("recover", settings, rows, out) as run:
        if run.already_complete and run.output_directory:
            return Recovered(load_logprobs(run.output_directory / LOGPROBS_FILE), run.get_summary())
        logprobs = restart_on_change(run.connector, lambda: recover_prompts(run.connector, rows, run.output_directory))
        run.details["route"] = run.connector.attack.allowances.access
        run.mark_complete()
        return Recovered(logprobs, run.get_summary())


def infer(*, out: Path | str | None = None, **options: Any) -> Inferred:
    """Estimate a green-list score and a confidence for every token, which `generate(inference=out)` reuses."""
    settings = validate_model(AttackSettings, options)
    with open_run("infer", settings.model_copy(update={"method": select_inference_method(settings)}), [], out) as run:
        if run.already_complete and run.output_directory:
            state = load_estimate(run.connector.vocabulary, run.output_directory)
        else:
            method_name, generation = restart_on_change(run.connector, lambda: _estimate_greenlist(run))
            generation.save_estimate()
            method, state = generation.method, generation.method.state()
            run.details |= method.get_summary() | {"method": method_name, "notes": method.notes}
            run.mark_complete()
        if not TokenScores.is_stored_in(state):
            return Inferred(np.zeros(0), np.zeros(0), run.get_summary())
        token_scores = TokenScores.from_arrays(state)
        return Inferred(token_scores.scores, token_scores.confidences, run.get_summary())


def generate(
    prompts: PromptSource, *, out: Path | str | None = None, prompt_field: str | None = None, **options: Any
) -> Generated:
    """Generate a text for each prompt with the attack method that `method` names."""
    settings = validate_model(AttackSettings, options)
    return _run_generation(
        "generate", METHODS.load_class(settings.method), settings, load_prompt_rows(prompts, prompt_field), out
    )


def forge(
    prompts: PromptSource, *, out: Path | str | None = None, prompt_field: str | None = None, **options: Any
) -> Generated:
    """Generate a text for each prompt that the provider's detector is meant to flag."""
    settings = validate_model(ForgerySettings, options)
    if (method_type := METHODS.load_class(settings.method)).goal is not Goal.FORGE:
        raise InputError(f"--method {settings.method} forges nothing; forge takes forge or piggyback")
    return _run_generation("forge", method_type, settings, load_prompt_rows(prompts, prompt_field), out)


def _run_generation(
    command: str,
    method_type: type[Method],
    settings: AttackSettings,
    prompts: Sequence[TextRow],
    output_directory: Path | str | None,
) -> Generated:
    report_overridden_settings(prompts, settings)
    with open_run(command, settings, prompts, output_directory) as run:
        if run.already_complete and run.output_directory:
            return Generated(read_texts(run.output_directory / TEXTS_FILE, prompts, len(prompts)), run.get_summary())
        cost_estimate = CostEstimate(len(prompts))
        generation: GenerationLoop | None = None
        budget_error = None

        def run_attempt() -> None:
            nonlocal generation
            generation = GenerationLoop.from_connector(run.connector, method_type, prompts, run.output_directory)
            cost_estimate.check_budget(generation.method)
            generation.prepare_method()
            cost_estimate.check_budget(generation.method)  # The measured context width can change the cost.
            generation.generate_texts()
            generation.save_estimate()

        try:
            restart_on_change(run.connector, run_attempt)
        except BudgetExhausted as error:
            budget_error = error
        finally:
            if generation and generation.is_prepared:
                run.details |= generation.method.get_summary()
                generation.save_texts()
        if run.output_directory:
            with translate_os_errors(run.output_directory / TEXTS_FILE):
                (run.output_directory / TEXTS_FILE).touch()
        texts = add_columns(generation.get_finished_texts(), prompts) if generation else []
        run.details |= {
            "method": settings.method,
            "texts": len(texts),
            "tokens": sum(len(text["token_ids"]) for text in texts),
            "notes": generation.method.notes if generation else [],
        }
        if budget_error:
            run.details |= {"complete": False, "stopped": str(budget_error)}
        else:
            run.mark_complete()
        return Generated(texts, run.get_summary(), budget_error)


def _probe_endpoint(attack: Attack) -> dict[str, Any]:
    probe_result = probe_opt_out_fields(attack, probe_watermark(attack))
    opt_outs = find_opt_outs(attack, probe_result)
    ensure_unchanged(attack)
    return {
        **attack.allowances.to_json(),
        "api": "chat" if attack.uses_chat else "completions",
        "route": attack.allowances.access.value,
        **{name: value for name, value in asdict(probe_result).items() if name != "field_opts_out"},
        "conclusion": probe_result.format_conclusion(),
        "opt_outs": asdict(opt_outs),
    }


def _estimate_greenlist(run: Run) -> tuple[str, GenerationLoop]:
    """Return the name of the method that produced the estimate, and the loop that holds it."""

    def prepare_method(name: str) -> GenerationLoop:
        generation = GenerationLoop.from_connector(run.connector, METHODS.load_class(name), [], run.output_directory)
        validate_inference_method(generation.method)
        CostEstimate(0).check_budget(generation.method)
        generation.prepare_method()
        return generation

    generation = prepare_method(run.connector.settings.method)
    if fallback_name := select_fallback_method(generation.method):
        return fallback_name, prepare_method(fallback_name)
    return run.connector.settings.method, generation
