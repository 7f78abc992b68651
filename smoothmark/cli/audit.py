"""The `audit` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from smoothmark.cli.options import add_settings_flags
from smoothmark.cli.report import FailOnOption, print_results
from smoothmark_audit import api
from smoothmark_audit.presets import PRESETS
from smoothmark_audit.results.gates import parse_gates
from smoothmark_audit.scenario import Scenario, StudyOptions

ENDPOINT_FLAGS = ("url", "served_model", "dialect", "guard_policy")
MODEL_FLAGS = ("target", "reference", "tokenizer", "device", "dtype", "backend")
SAMPLING_FLAGS = ("chat", "system", "temperature", "top_p", "reasoning_tokens")
WATERMARK_FLAGS = ("watermark", "watermark_config", "key", "gamma", "delta", "key_count")
METRIC_FLAGS = ("sources", "edits", "human_texts", "prompt_field", "text_field")
EVALUATION_FLAGS = ("evaluate", "edit_rates", "task", "answer_field", "task_match", "task_max_tokens")
SIZE_FLAGS = (
    "texts",
    "max_texts",
    "max_tokens",
    "repeated_requests",
    "max_queries",
    "max_seeds",
    "seed",
    "key_repeats",
    "seed_repeats",
)


@add_settings_flags(StudyOptions, only=("guard", "watermarks", "show_samples", "price", "prompt_price", "workers"))
@add_settings_flags(Scenario, only=EVALUATION_FLAGS)
@add_settings_flags(
    Scenario, only=(*ENDPOINT_FLAGS, *MODEL_FLAGS, *SAMPLING_FLAGS, *WATERMARK_FLAGS, *METRIC_FLAGS, *SIZE_FLAGS)
)
def run_audit(
    config: Annotated[Path | None, Argument(help="A TOML file that describes the study.")] = None,
    preset: Annotated[str | None, Option(help="A built-in study.")] = None,
    list_presets: Annotated[bool, Option("--list-presets", help="List the built-in studies.")] = False,
    only: Annotated[list[str] | None, Option(help="Run only the scenario with this name. Repeatable.")] = None,
    estimate: Annotated[bool, Option("--estimate", help="Print the estimated cost, and exit.")] = False,
    fail_on: FailOnOption = None,
    false_positive_rate: Annotated[
        list[str] | None,
        Option(
            metavar="FLOAT",
            help="For flagging a text. Of several, each gets a curve and the first decides. Default: 1 in 31,600.",
        ),
    ] = None,
    opt_outs: Annotated[
        bool | None,
        Option("--opt-outs/--no-opt-outs", help="Probe for requests that disable the watermark. Default: on."),
    ] = None,
    out: Annotated[Path | None, Option(help="Default: out/NAME. A rerun skips completed jobs.")] = None,
    cells: Annotated[Path | None, Option(help="The job cache directory. Default: a private directory.")] = None,
    prompts: Annotated[list[Path] | None, Option(help="A prompt file. Presets take LFQA, then OpenGen.")] = None,
    ray_address: Annotated[str | None, Option(help="Run the jobs on this Ray cluster.")] = None,
    gpus_per_cell: Annotated[float, Option(help="The GPUs that each job reserves on Ray.")] = 0,
    **settings: Any,
) -> None:
    """Detect, edit, remove and forge a watermark, and write a report.

    \b
    Examples:
      smoothmark audit
      smoothmark audit --url http://127.0.0.1:8000/v1 --watermark vllm --watermark-config config.json
      smoothmark audit --url http://127.0.0.1:8000/v1 --guard --fail-on removed
      smoothmark audit study.toml --out out/study
    """
    if list_presets:
        for name, (description, _) in PRESETS.items():
            print(f"{name:<16}{description}")
        return
    gates = parse_gates(fail_on or ())
    settings |= {"preset": preset, "prompts": prompts or (), "only": only}
    settings |= {} if opt_outs is None else {"opt_outs": opt_outs}
    settings |= {"false_positive_rate": false_positive_rate} if false_positive_rate else {}
    if estimate:
        print(api.estimate(config, **settings).sentence)
        return
    out = out or api.get_default_output_directory(config, preset, settings)
    results = api.audit(config, out=out, cells=cells, ray_address=ray_address, gpus_per_cell=gpus_per_cell, **settings)
    print_results(results, out, gates)
