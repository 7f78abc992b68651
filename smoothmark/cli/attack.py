"""The `probe`, `recover`, `infer`, `generate` and `forge` commands."""

import sys
from pathlib import Path
from typing import Annotated, Any

import orjson
from typer import Option

import smoothmark
from smoothmark.cli.options import JsonOption, add_settings_flags
from smoothmark_attacker.errors import QuotaExhausted
from smoothmark_attacker.forgery.settings import ForgerySettings
from smoothmark_attacker.settings import (
    AttackerVisibleSettings,
    AttackSettings,
    EndpointSettings,
    InferenceSettings,
    PaperSettings,
)
from smoothmark_shared.progress import escape_terminal_text

PromptsOption = Annotated[Path, Option(help="JSON, CSV or Parquet with `prompt`, or text with a prompt per line.")]
PromptFieldOption = Annotated[str | None, Option(help="The field or column with the prompt. Default: prompt.")]
OutputOption = Annotated[Path, Option(help="The output directory. Repeat the command to resume an interrupted run.")]
FORGE_FLAGS = {
    *EndpointSettings.model_fields,
    *AttackerVisibleSettings.model_fields,
    "method",
    "batch_size",
    "inference",
}


@add_settings_flags(EndpointSettings)
def run_probe(
    json: JsonOption = False,
    out: Annotated[Path | None, Option(help="A directory for the request log and summary.")] = None,
    **options: Any,
) -> None:
    """Probe an endpoint's capabilities and identify its watermark.

    \b
    Example:
      smoothmark probe --url http://127.0.0.1:8000/v1 --json
    """
    probe_result = smoothmark.probe(out=out, **options)
    print(orjson.dumps(probe_result).decode() if json else escape_terminal_text(_format_probe_result(probe_result)))
    if out and probe_result.get("reused"):
        print(escape_terminal_text(_describe_reuse(probe_result, out / "summary.json")), file=sys.stderr)


@add_settings_flags(AttackSettings, only=(*EndpointSettings.model_fields, "chat", "system", "one_by_one"))
def run_recover(
    prompts: PromptsOption, out: OutputOption, prompt_field: PromptFieldOption = None, **options: Any
) -> None:
    """Recover the full next-token distribution after each prompt.

    \b
    Example:
      smoothmark recover --prompts prompts.txt --out out/recovered
    """
    _print_summary(
        smoothmark.recover(prompts, out=out, prompt_field=prompt_field, **options).summary, out / "logprobs.npy"
    )


@add_settings_flags(InferenceSettings)
def run_infer(out: OutputOption, **options: Any) -> None:
    """Estimate the green list, for `generate --inference` to reuse.

    \b
    Examples:
      smoothmark infer --out out/list
      smoothmark infer --method paper --prefixes 100 --position rank --out out/paper-list
    """
    _print_summary(smoothmark.infer(out=out, **options).summary, out / "inference.npz")


@add_settings_flags(AttackSettings)
def run_generate(
    prompts: PromptsOption, out: OutputOption, prompt_field: PromptFieldOption = None, **options: Any
) -> None:
    """Generate a text for each prompt, without the watermark.

    \b
    Examples:
      smoothmark generate --prompts prompts.txt --out out/attack
      smoothmark generate --method watermarked --prompts prompts.txt --out out/control
    """
    _print_generation_result(smoothmark.generate(prompts, out=out, prompt_field=prompt_field, **options), out)


@add_settings_flags(ForgerySettings, only=FORGE_FLAGS - set(PaperSettings.model_fields))
def run_forge(
    prompts: PromptsOption, out: OutputOption, prompt_field: PromptFieldOption = None, **options: Any
) -> None:
    """Generate texts that the endpoint's detector should flag, although its model did not generate them.

    \b
    Examples:
      smoothmark forge --prompts prompts.txt --out out/forged
      smoothmark forge --method piggyback --prompts prompts.txt --out out/changed
    """
    _print_generation_result(smoothmark.forge(prompts, out=out, prompt_field=prompt_field, **options), out)


def _print_generation_result(result: "smoothmark.Generated", out: Path) -> None:
    _print_summary(result.summary, out / "texts.jsonl")
    if isinstance(result.stopped, QuotaExhausted):
        raise result.stopped
    if result.stopped:
        print(
            escape_terminal_text(f"Unfinished: {result.stopped}. {len(result.texts)} texts are saved."), file=sys.stderr
        )


def _format_value(value: Any) -> str:
    if isinstance(value, bool | None):
        return {True: "yes", False: "no", None: "unknown"}[value]
    if isinstance(value, dict):
        return orjson.dumps(value).decode()
    return str(round(value, 3) if isinstance(value, float) else value)


def _format_probe_result(probe_result: dict[str, Any]) -> str:
    rows = {name: value for name, value in probe_result.items() if name not in ("phases", "complete", "opt_outs")}
    rows |= {f"opt_outs.{name}": value for name, value in probe_result.get("opt_outs", {}).items()}
    width = max(map(len, rows))
    return "\n".join(f"{name:<{width}}  {_format_value(value)}" for name, value in rows.items())


def _print_summary(summary: dict[str, Any], path: Path) -> None:
    for note in summary.get("notes", ()):
        print(escape_terminal_text(note), file=sys.stderr)
    if "route" in summary:
        print(f"Route: {summary['route']}")
    cost = f"{summary['queries']:,} queries in {summary['requests']:,} requests"
    if summary.get("reused"):
        print(escape_terminal_text(_describe_reuse(summary, path)))
    elif summary.get("texts") == 0:
        print(f"No text was finished after {cost}.")
    else:
        print(escape_terminal_text(f"Wrote {path} for {cost}."))


def _describe_reuse(summary: dict[str, Any], path: Path) -> str:
    message = f"Reused {path} from a finished run."
    if reason := summary.get("endpoint_check_reason"):
        advice = "For new results, choose another --out."
        return f"{message} The endpoint could not be verified as unchanged: {reason}. {advice}"
    if summary["endpoint_check"] == "unchanged":
        return f"{message} The endpoint was checked, and its responses are unchanged."
    return message
