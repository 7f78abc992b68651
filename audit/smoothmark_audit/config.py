"""Builds a `Study` from a TOML file or a preset, and the flags that override it."""

import difflib
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from smoothmark_audit.presets import load_preset
from smoothmark_audit.scenario import BUILT_IN_PROMPTS, Scenario, Study, StudyOptions, split_names
from smoothmark_audit.sweeps import expand_sweeps
from smoothmark_server.watermarks.external.loading import anchor_reference, is_class_reference, load_schemes
from smoothmark_shared.errors import InputError, describe_validation_error
from smoothmark_shared.text_files import read_text

PATH_FIELDS = ("prompts", "human_texts", "watermark_config", "guard_policy", "task")
OTHER_WATERMARKS = "*"  # A block with this `watermark` applies to those of `watermarks` that no block names.
SCHEME_FIELDS = ("watermark", "watermarks")
ENDPOINT_DEFAULTS = {"target": None, "sources": ("calibrated", "watermarked", "reference"), "recover": "all"}


class ConfigError(InputError):
    def __init__(self, field: str, cause: str, block_index: int | None = None) -> None:
        super().__init__(f"{field}: {cause}")
        self.field, self.block_index = field, block_index


def choose_preset(settings: Mapping[str, Any]) -> str:
    """Return the name of the preset for an audit without a configuration.

    The default preset includes the paper's attack, which is affordable only on an unguarded server that the audit
    starts.
    """
    is_endpoint = any(settings.get(name) is not None for name in ("url", "guard_policy"))
    return "guard" if settings.get("guard") else "endpoint" if is_endpoint else "default"


def parse_study(
    document: Mapping[str, Any], overrides: Mapping[str, Any] | None = None, *, is_preset: bool = False
) -> Study:
    """Validate `document`, the content of a configuration file, as a study.

    Top-level values are the defaults of each `[[settings]]` block, and `overrides` replace both. The override `only`
    selects blocks by name. Unless `is_preset`, an unset field takes its value from the preset that `choose_preset`
    returns.
    """
    document, overrides = _normalize_names(document), dict(overrides or {})
    blocks = document.pop("settings", [{}])
    if not (isinstance(blocks, list) and blocks and all(isinstance(block, dict) for block in blocks)):
        raise ConfigError("settings", "write each as a [[settings]] block")
    blocks = list(map(_normalize_names, blocks))
    _load_external_schemes([document, *blocks, overrides])
    option_values = {
        name: values.pop(name)
        for values in (document, overrides)
        for name in StudyOptions.model_fields
        if name in values
    }
    options, only = _validate_block(StudyOptions, option_values, {}, None), overrides.pop("only", None)
    if options.watermarks and "watermark" in overrides:
        options = options.model_copy(update={"watermarks": tuple(_to_list(overrides.pop("watermark")))})
    named_watermarks = [name for block in blocks for name in _to_list(block.get("watermark", []))]
    scenarios = []
    for watermark_values in [{"watermark": name} for name in options.watermarks] or [{}]:
        for block_index, block in enumerate(blocks):
            if (name := watermark_values.get("watermark")) and "watermark" in block:
                selector = name if name in named_watermarks else OTHER_WATERMARKS
                if selector not in _to_list(block["watermark"]):
                    continue  # A block that sets `watermark` applies only to that watermark.
            values = document | block | watermark_values | overrides
            default_name = f"setting {block_index + 1}" if len(blocks) > 1 and not is_preset else ""
            fallback = {"name": default_name} | (ENDPOINT_DEFAULTS if values.get("url") else {})
            fallback |= {} if is_preset else _get_defaults(values, guard=options.guard)
            points = expand_sweeps(fallback | values)
            scenarios += [_validate_block(Scenario, point, block, block_index) for point in points]
    if only:
        scenarios = _select_scenarios(scenarios, only)
    if len({(scenario.name, scenario.watermark) for scenario in scenarios}) < len(scenarios):
        raise ConfigError("name", "two settings have the same name")
    return Study(**dict(options), settings=tuple(scenarios))


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _load_external_schemes(tables: Sequence[dict[str, Any]]) -> None:
    """Load each class, FILE.py:CLASS and MODULE:CLASS in `tables`, and replace it by its name, in place."""
    fields = [(table, name) for table in tables for name in SCHEME_FIELDS if name in table]
    values: list[Any] = []
    for table, name in fields:
        _map_schemes(name, table[name], values.append)
    names = load_schemes(list(filter(is_class_reference, values)))
    for table, name in fields:
        table[name] = _map_schemes(
            name, table[name], lambda value: names[value] if is_class_reference(value) else value
        )


def _map_schemes(field: str, value: Any, convert: Callable[[Any], Any]) -> Any:
    """Apply `convert` to the one scheme in `value`, or to each of its list of schemes."""
    value = split_names(value) if field == "watermarks" else value
    return list(map(convert, value)) if isinstance(value, list | tuple) else convert(value)


def _get_defaults(values: Mapping[str, Any], *, guard: bool) -> dict[str, Any]:
    prompts = values.get("prompts")
    prompt_files = [prompts] if isinstance(prompts, str) else []
    preset = load_preset(choose_preset({**values, "guard": guard}), prompt_files, values)
    return {name: value for name, value in preset.items() if name in Scenario.model_fields}


def _select_scenarios(scenarios: Sequence[Scenario], only: Sequence[str]) -> list[Scenario]:
    names = dict.fromkeys(scenario.name for scenario in scenarios)
    if unknown := [name for name in only if name not in names]:
        raise InputError(f"no setting is named {unknown[0]!r}: choose from {', '.join(map(repr, names))}")
    return [scenario for scenario in scenarios if scenario.name in only]


def read_config(path: Path, overrides: Mapping[str, Any] | None = None) -> Study:
    text = read_text(path)
    try:
        document = _normalize_names(tomllib.loads(text))
        for block in (document, *(document["settings"] if isinstance(document.get("settings"), list) else ())):
            _resolve_paths(block, path.parent)
        return parse_study(document, overrides)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from None
    except ConfigError as error:
        raise InputError(f"{path}{_format_line_suffix(error, text)}: {error}") from None


def _normalize_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with snake_case keys, so that `Max-Tokens` means `max_tokens`."""
    normalized: dict[str, Any] = {}
    for name, value in values.items():
        if (normalized_name := name.strip().lower().replace("-", "_")) in normalized:
            raise ConfigError(normalized_name, "given twice")
        normalized[normalized_name] = value
    return normalized


def _resolve_paths(block: Any, directory: Path) -> None:
    """Resolve the file paths in `block` against the configuration's `directory`, in place."""

    def resolve_path(value: Any) -> Any:
        is_path = isinstance(value, str) and value not in BUILT_IN_PROMPTS and not value.lstrip().startswith("{")
        return str(directory / Path(value).expanduser()) if is_path else value

    for name, value in block.items() if isinstance(block, dict) else ():
        if name.lower().replace("-", "_") in PATH_FIELDS:
            block[name] = list(map(resolve_path, value)) if isinstance(value, list) else resolve_path(value)
        elif name.lower() in SCHEME_FIELDS:
            block[name] = _map_schemes(name.lower(), value, lambda scheme: anchor_reference(scheme, directory))


def _validate_block(model: Any, values: dict[str, Any], block: Mapping[str, Any], block_index: int | None) -> Any:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        location, cause = describe_validation_error(error)
        if not location:
            raise InputError(cause) from None
        field, *inner = location
        cause = ": ".join([*(str(part) for part in inner if isinstance(part, str)), cause])
        if field not in model.model_fields:
            matches = difflib.get_close_matches(str(field), [*Scenario.model_fields, *StudyOptions.model_fields], 1)
            cause = "unknown setting" + (
                f"; did you mean {matches[0]}?" if matches and matches[0] != field else " here"
            )
        raise ConfigError(str(field), cause, block_index if field in block else None) from None


def _format_line_suffix(error: ConfigError, text: str) -> str:
    name_pattern = re.compile(rf"""[\s\["']*{re.escape(error.field).replace("_", "[-_]")}\b""", re.IGNORECASE)
    block_index = None
    for line_number, line in enumerate(text.split("\n"), 1):
        if re.match(r"\s*\[\[\s*settings", line, re.IGNORECASE):
            block_index = 0 if block_index is None else block_index + 1
        if block_index == error.block_index and name_pattern.match(line):
            return f", line {line_number}"
    return ""
