"""Loads the built-in studies from the TOML files in this package.

A table with a `title` is a preset, and any other table is a fragment. `include` merges the named presets or fragments
into a table or a `settings` block, in order and below its own values. A `settings` block's `name` may refer to its
values, as in "{target}". Each preset of paper.toml exists at both sizes of sizes.toml.
"""

import tomllib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from smoothmark_shared.errors import InputError


class Preset(NamedTuple):
    title: str
    values: dict[str, Any]  # The content of a configuration file, with every `include` resolved.


def load_preset(
    name: str, prompt_files: Sequence[str] = (), overridden: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return the preset `name` as the content of a configuration file.

    Args:
        name: A key of `PRESETS`.
        prompt_files: The first replaces the built-in questions and chat prompts, and the last the openings.
        overridden: The settings that the user provided.
    """
    if name not in PRESETS:
        raise InputError(f"unknown preset {name!r}: choose from {', '.join(PRESETS)}")
    overridden, replacements = overridden or {}, {}
    if prompt_files:
        replacements = {"questions": prompt_files[0], "chat": prompt_files[0], "openings": prompt_files[-1]}
    elif overridden.get("system") or overridden.get("chat"):
        replacements = {"openings": "chat"}
    document = _substitute_values(PRESETS[name].values | {"title": PRESETS[name].title}, replacements)
    if "texts" in overridden:  # An explicit text count is exact.
        document.pop("max_texts", None)
    if "false_positive_rate" in overridden:  # Null texts can calibrate a threshold only for the paper's 1%.
        document.pop("threshold_texts", None)
    # The default preset's small KV cache fits only its own model and sequence length.
    if name == "default" and (prompt_files or {"target", "max_tokens"} & set(overridden)):
        del document["cache_mb"]
    if name == "compare" and overridden.get("url"):  # A client can change neither the model, the scheme nor δ.
        del document["target"], document["watermarks"]
        document["settings"] = [{"temperature": document["settings"][-1]["temperature"]}]
    if "settings" in document:  # One file for both prompt sets would duplicate a block, so blocks are keyed by name.
        blocks = [_substitute_values(block, replacements) for block in document["settings"]]
        document["settings"] = list({block.get("name", index): block for index, block in enumerate(blocks)}.values())
    return document


def _substitute_values(table: Mapping[str, Any], prompt_files: Mapping[str, str]) -> dict[str, Any]:
    """Return a copy of `table` with its built-in `prompts` replaced and the placeholders in its `name` filled."""
    values = dict(table)
    if values.get("prompts") in prompt_files:
        values["prompts"] = prompt_files[values["prompts"]]
    if "name" in values:
        base_names = {name: Path(str(value)).name.removesuffix(".jsonl") for name, value in values.items()}
        values["name"] = values["name"].format_map(base_names)
    return values


def _resolve_includes(table: Mapping[str, Any], tables: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name in table.get("include", ()):
        values |= _resolve_includes(tables[name], tables)
    values |= {name: value for name, value in table.items() if name != "include"}
    if "settings" in table:
        values["settings"] = [_resolve_includes(block, tables) for block in table["settings"]]
    return values


def _load_presets() -> dict[str, Preset]:
    operator, paper, sizes = (
        tomllib.loads((files(__name__) / f"{name}.toml").read_text("utf-8")) for name in ("operator", "paper", "sizes")
    )
    variants = (
        (operator | paper, sizes["small"], "", ""),
        (paper, sizes["paper"], "-paper", " (the paper's models)"),
    )
    return {
        name + name_suffix: Preset(table["title"] + title_suffix, _resolve_includes(table, tables | fragments))
        for tables, fragments, name_suffix, title_suffix in variants
        for name, table in tables.items()
        if "title" in table
    }


PRESETS = _load_presets()
