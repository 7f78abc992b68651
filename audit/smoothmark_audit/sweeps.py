"""Expands a list, in a setting that takes one value, into one scenario for each value."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel

from smoothmark_audit.scenario import Scenario
from smoothmark_server.watermarks import WATERMARKS, WatermarkOptions
from smoothmark_shared import defaults
from smoothmark_shared.errors import InputError

MAX_SWEEP_SIZE = 1000
CONFIG_FIELD = "watermark_config"
# Several false-positive rates apply to the same texts, so they need no scenario each.
UNSWEPT_FIELDS = ("name", "false_positive_rate")
PRIVATE_FIELDS = ("key", "system", "url", CONFIG_FIELD)  # A scenario's name gives their ordinal, and never their value.
FILE_FIELDS = ("target", "reference", "tokenizer", "oracle", "prompts", "human_texts", "guard_policy", "task")
FieldPath = tuple[str, ...]


def expand_sweeps(values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield `values` once for each combination of its swept fields, with `name`, `sweep` and `sweep_index` set."""
    watermarks = values.get("watermark")
    if isinstance(watermarks, list | tuple):  # The scheme determines which of its options are lists.
        _validate_axes({("watermark",): watermarks})
        for watermark in watermarks:
            yield from expand_sweeps({**values, "watermark": watermark})
        return
    options_class = _get_options_class(values)
    axes: dict[FieldPath, Any] = {
        (name,): value
        for name, value in values.items()
        if name not in UNSWEPT_FIELDS and _is_sweep(Scenario, name, value)
    }
    if options_class:
        config = values[CONFIG_FIELD]
        axes |= {(CONFIG_FIELD, name): value for name, value in config.items() if _is_sweep(options_class, name, value)}
    if not axes:
        yield dict(values)
        return
    _validate_axes(axes)
    for sweep_index, combination in enumerate(product(*map(enumerate, axes.values()))):
        point, labels = dict(values), {}
        for path, (value_index, value) in zip(axes, combination, strict=True):
            name, is_option = path[-1], len(path) > 1
            point[path[0]] = point[CONFIG_FIELD] | {name: value} if is_option else value
            is_private = options_class.is_secret(name) if options_class and is_option else name in PRIVATE_FIELDS
            labels[name] = (
                f"#{value_index + 1}" if is_private or isinstance(value, dict) else _format_value(name, value)
            )
        if point.get("attack_sweep") == "first" and sweep_index:
            point |= _get_unattacked_settings(point)
        name = ", ".join(filter(None, [str(values.get("name", "")), *(" ".join(pair) for pair in labels.items())]))
        yield {"evaluate": True} | point | {"name": name, "sweep": labels, "sweep_index": sweep_index}


def _get_unattacked_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the overrides that limit a scenario to the endpoint's own texts and their edits."""
    overrides = {"sources": ["watermarked"], "repeated_requests": 0, "opt_outs": False, "perplexity_only": True}
    # Without `target`, the reference can be the source of the endpoint's tokenizer.
    return overrides | ({"reference": "none"} if values.get("target", defaults.TARGET) else {})


def _get_options_class(values: Mapping[str, Any]) -> type[WatermarkOptions] | None:
    """Return the scheme's options if `watermark_config` is a table with a list. A JSON file is never swept."""
    config, watermark = values.get(CONFIG_FIELD), values.get("watermark", defaults.WATERMARK)
    has_list = isinstance(config, dict) and any(isinstance(value, list | tuple) for value in config.values())
    if not (has_list and isinstance(watermark, str) and watermark in WATERMARKS):
        return None
    options_class: type[WatermarkOptions] = WATERMARKS.load_class(watermark).select_class(config).Options
    return options_class


def _is_sweep(model: type[BaseModel], name: str, value: Any) -> bool:
    field = model.model_fields.get(name)
    return field is not None and isinstance(value, list | tuple) and not _accepts_list(field.annotation)


def _accepts_list(annotation: Any) -> bool:
    origin = get_origin(annotation) or annotation
    if origin is Any or (isinstance(origin, type) and origin is not str and issubclass(list, origin)):
        return True
    return origin in (tuple, set, frozenset) or (origin is not dict and any(map(_accepts_list, get_args(annotation))))


def _validate_axes(axes: Mapping[FieldPath, Any]) -> None:
    for path, axis in axes.items():
        if not axis or any(isinstance(value, list | tuple) for value in axis):
            raise InputError(f"{'.'.join(path)}: a sweep must be a flat list of at least one value")
    if (size := prod(map(len, axes.values()))) > MAX_SWEEP_SIZE:
        raise InputError(f"the sweep has {size:,} combinations, and the limit is {MAX_SWEEP_SIZE:,}")


def _format_value(name: str, value: Any) -> str:
    if name in FILE_FIELDS:
        return Path(str(value)).name
    return f"{value:g}" if isinstance(value, float) else str(value)
