"""Reads a scenario's prompts, and derives the settings that they imply."""

from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from smoothmark_attacker.prompts import parse_conditions, requires_chat
from smoothmark_audit.scenario import BUILT_IN_PROMPTS, Scenario
from smoothmark_shared.text_files import PROMPT_FIELDS, TextRow, read_rows, select_fields

UNSPECIFIED_KIND = "other"  # For a row without `kind`, in a file whose other rows have one.


def read_prompts(name: str, prompt_field: str | None = None) -> list[TextRow]:
    """Read the file or built-in set `name`. Its kinds alternate, so that the first few texts cover all of them."""
    if name in BUILT_IN_PROMPTS:
        (path,) = Path(str(files("smoothmark_audit") / "prompts")).glob(f"{name}.*")
        rows = read_rows(path)
    else:
        rows = read_rows(Path(name), select_fields(prompt_field, PROMPT_FIELDS))
    row_counts = Counter[str | None]()

    def get_rank_in_kind(row: TextRow) -> int:
        row_counts[kind := parse_conditions(row).kind] += 1
        return row_counts[kind]

    return sorted(rows, key=get_rank_in_kind)


def list_kinds(rows: Sequence[TextRow]) -> list[str | None]:
    """Return the kind of each row. All are None if no row has one."""
    kinds = [parse_conditions(row).kind for row in rows]
    return [kind or UNSPECIFIED_KIND for kind in kinds] if any(kinds) else kinds


def with_implied_settings(scenario: Scenario, rows: Sequence[TextRow]) -> Scenario:
    """Set `chat` for the whole file, and let a deployed model end its replies unless `ignore_eos` was set."""
    chat = requires_chat(rows, scenario)
    is_deployment = chat or scenario.chat_only or bool(scenario.url)
    ignore_eos = scenario.ignore_eos if "ignore_eos" in scenario.model_fields_set else not is_deployment
    return scenario.model_copy(update={"chat": chat, "ignore_eos": ignore_eos})
