"""Writes results, loads those of any format version, and merges several for a comparison."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError

from smoothmark_audit.results.conclusions import derive_conclusions
from smoothmark_audit.results.model import Results, ScenarioResult
from smoothmark_audit.results.output_files import RESULTS_FILE, write_files
from smoothmark_audit.scenario import Scenario
from smoothmark_server.policy import ApiPolicy
from smoothmark_shared.errors import InputError, describe_validation_error
from smoothmark_shared.storage import FORMAT_VERSION, read_json

MIN_KL = 1e-6
# Format 1 does not record the goal of a source.
FORMAT_1_CONTROLS = ("watermarked", "unwatermarked", "reference", "true-logits")
# These configure a server that the audit starts. A running endpoint has its own values, which a client cannot see.
SERVER_SETTINGS = (*ApiPolicy.model_fields, "gamma", "delta", "key_count", "cache_mb")


def drop_assumed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return one scenario's `settings`, without smoothmark's server defaults if they describe a running endpoint."""
    assumed = {name: Scenario.model_fields[name].default for name in SERVER_SETTINGS} if settings.get("url") else {}
    return {name: value for name, value in settings.items() if name not in assumed or value != assumed[name]}


def write_results(results: Results, output_directory: Path) -> None:
    document = {"format_version": FORMAT_VERSION, **results.model_dump(mode="json")}
    write_files(
        output_directory, {RESULTS_FILE: orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)}
    )


def load_results(directory: Path) -> Results:
    path = directory / RESULTS_FILE if directory.is_dir() else directory
    if not path.is_file():
        raise InputError(f"there is no {RESULTS_FILE} in {directory}: pass the --out directory of a finished audit")
    document = read_json(path)
    try:
        document = document if "answers" in document else _migrate_format_1(document)
        configuration = document["configuration"]
        configuration["settings"] = [drop_assumed_settings(settings) for settings in configuration["settings"]]
        return derive_conclusions(Results.model_validate(document))
    except ValidationError as error:
        location, cause = describe_validation_error(error)
        raise InputError(f"{path} is not an audit's results: {'.'.join(map(str, location))}: {cause}") from None
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is not an audit's results: {error!r}") from None


def _migrate_format_1(document: dict[str, Any]) -> dict[str, Any]:
    """Migrate results that predate `answers`. Their metrics are kept, and their verdicts are derived again."""
    has_endpoint_key = any(scenario["url"] for scenario in document["configuration"]["settings"])
    for source in document["sources"]:
        source["goal"] = "control" if source["name"] in FORMAT_1_CONTROLS else "remove"
        for metrics in (source, source["intervals"], source["per_text"]):
            metrics |= {"detector_z": metrics["z_unique"]} if "z_unique" in metrics else {}
        if source["name"] == "watermarked" and (source["kl"] or 0) < MIN_KL:
            # Format 1 recorded a KL of 0 for a watermark that acts during sampling.
            source["intervals"].pop("kl", None)
        complete_columns = {
            name: values for name, values in source["per_text"].items() if len(values) == source["texts"]
        }
        source["scores"] = [
            {"index": index} | {name: values[index] for name, values in complete_columns.items()}
            for index in range(source["texts"])
        ]
        if (perplexity := source["intervals"].get("perplexity")) and (perplexity["low"] or 1) < 1:
            perplexity |= {"low": None, "high": None}
        # Format 1 does not record the origin of the key, so the tokens' green-list classes are removed.
        for sample in source["samples"]:
            sample["pieces"] = [(piece, None) for piece, _ in sample["pieces"]]
        source["samples"] = [] if has_endpoint_key else source["samples"]
        if source["name"] == "watermarked":
            document["settings"][source["setting"]]["control"] = source
    return document | {"defences": None, "key_origin": "endpoint" if has_endpoint_key else "given"}


def merge_results(runs: Sequence[tuple[str, Results]]) -> Results:
    """Concatenate the scenarios of `runs`, and prefix each scenario's name with its run's label."""
    scenarios: list[ScenarioResult] = []
    sources = []
    for label, run in runs:
        sources += [source.model_copy(update={"setting": source.setting + len(scenarios)}) for source in run.sources]
        scenarios += [
            scenario.model_copy(update={"name": ", ".join(filter(None, (label, scenario.name)))})
            for scenario in run.settings
        ]
    origins = {run.key_origin for _, run in runs}
    return derive_conclusions(
        Results(
            title=f"{' and '.join(label for label, _ in runs)}, side by side",
            settings=scenarios,
            sources=sources,
            key_origin="given" if "given" in origins else "endpoint" if "endpoint" in origins else "study",
            finished_at=max((run.finished_at for _, run in runs if run.finished_at), default=None),
            configuration={"runs": {label: run.configuration for label, run in runs}},
            versions={f"{label}: {name}": value for label, run in runs for name, value in run.versions.items()},
            revisions={f"{label}: {name}": value for label, run in runs for name, value in run.revisions.items()},
        )
    )
