"""The `audit` and `report` commands as functions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from smoothmark_audit.config import choose_preset, parse_study, read_config
from smoothmark_audit.presets import load_preset
from smoothmark_audit.results.model import Results
from smoothmark_audit.scenario import Study
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import console

if TYPE_CHECKING:
    from smoothmark_audit.planning.estimate import StudyCostEstimate

PathArgument = Path | str
ConfigArgument = PathArgument | Mapping[str, Any] | None
DEFAULT_OUTPUT_ROOT = Path("out")


def audit(
    config: ConfigArgument = None,
    *,
    preset: str | None = None,
    prompts: PathArgument | Sequence[PathArgument] = (),
    out: PathArgument | None = None,
    cells: PathArgument | None = None,
    ray_address: str | None = None,
    gpus_per_cell: float = 0,
    **settings: Any,
) -> Results:
    """Run a study, write its results and report, and return the results.

    `config` is a TOML file or its parsed content, and `settings` are the command's flags, which override it. `out` is
    the output directory, and `cells` is the directory that caches finished jobs. With `ray_address`, the jobs run on
    that Ray cluster with `gpus_per_cell` GPUs each.
    """
    study = load_study(config, preset, prompts, settings)
    from smoothmark_audit.study import run_study  # Imports torch, so it follows the validation of the settings.

    directory = Path(out) if out else get_default_output_directory(config, preset, settings)
    return run_study(study, directory, Path(cells) if cells else None, ray_address, gpus_per_job=gpus_per_cell)


def estimate(
    config: ConfigArgument = None,
    *,
    preset: str | None = None,
    prompts: PathArgument | Sequence[PathArgument] = (),
    **settings: Any,
) -> "StudyCostEstimate":
    """Estimate the queries that `audit` would send and their cost, without contacting the endpoint."""
    study = load_study(config, preset, prompts, settings)
    from smoothmark_audit.study import estimate_study

    return estimate_study(study)


def report(*directories: PathArgument, out: PathArgument | None = None) -> Results:
    """Render the report of finished audits again, into `out` if provided. Several audits are compared."""
    from smoothmark_audit.planning.output_directory import list_legacy_cache_files
    from smoothmark_audit.report.exports import write_report
    from smoothmark_audit.results.files import load_results, merge_results

    if not (paths := [Path(directory) for directory in directories]):
        raise InputError("pass the output directory of at least one finished audit")
    runs = [load_results(path) for path in paths]
    results = runs[0] if len(runs) == 1 else merge_results(list(zip(_build_run_labels(paths), runs, strict=True)))
    output_directory = Path(out) if out else get_default_report_directory(paths)
    write_report(results, output_directory)
    if job_files := list_legacy_cache_files(output_directory):
        console.print(f"Do not share {job_files[0].parent}: an earlier smoothmark left watermarked texts in it.")
    return results


def get_default_output_directory(config: ConfigArgument, preset: str | None, settings: Mapping[str, Any]) -> Path:
    name = Path(config).stem if isinstance(config, PathArgument) else preset or "audit"
    return DEFAULT_OUTPUT_ROOT / (f"{name}-guard" if settings.get("guard") else name)


def get_default_report_directory(directories: Sequence[Path]) -> Path:
    first = directories[0] if directories[0].is_dir() else directories[0].parent
    return first if len(directories) == 1 else DEFAULT_OUTPUT_ROOT / "comparison"


def load_study(
    config: ConfigArgument,
    preset: str | None,
    prompts: PathArgument | Sequence[PathArgument],
    settings: Mapping[str, Any],
) -> Study:
    if config is not None and preset:
        raise InputError("give a configuration file or --preset, not both")
    prompt_files = [str(path) for path in ([prompts] if isinstance(prompts, PathArgument) else prompts)]
    overrides = {"target" if name == "model" else name: value for name, value in settings.items()}
    overrides = {name: str(value) if isinstance(value, Path) else value for name, value in overrides.items()}
    if config is None:
        document = load_preset(preset or choose_preset(overrides), prompt_files, overrides)
        return parse_study(document, overrides, is_preset=True)
    overrides |= {"prompts": prompt_files[0]} if prompt_files else {}
    return read_config(Path(config), overrides) if isinstance(config, PathArgument) else parse_study(config, overrides)


def _build_run_labels(paths: Sequence[Path]) -> list[str]:
    """Return each directory's name, with a numeric suffix where names collide."""
    names = [get_default_report_directory([path]).resolve().name for path in paths]
    return [f"{name} {index}" if names.count(name) > 1 else name for index, name in enumerate(names, 1)]
