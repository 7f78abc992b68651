"""texts.jsonl: a line for each finished text, with the other columns of its prompt."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict, cast

import orjson

from smoothmark_shared.errors import InputError
from smoothmark_shared.storage import translate_os_errors
from smoothmark_shared.text_files import TextRow

TEXTS_FILE = "texts.jsonl"


class GeneratedText(TypedDict):
    """The fields that every line of texts.jsonl has."""

    index: int
    prompt: str
    text: str
    prompt_ids: list[int]
    token_ids: list[int]


def get_columns(prompt: TextRow) -> dict[str, Any]:
    """Return the prompt's other columns. A name that collides, ignoring case as `detect` does, gets a prefix."""
    return prompt.export_columns(GeneratedText.__annotations__)


def add_columns(texts: Sequence[GeneratedText], prompts: Sequence[TextRow]) -> list[GeneratedText]:
    return [cast(GeneratedText, {**text, **get_columns(prompts[text["index"]])}) for text in texts]


def read_texts(path: Path, prompts: Sequence[TextRow], expected_count: int | None = None) -> list[GeneratedText]:
    """Read texts.jsonl, and raise InputError unless every line is a generated text for one of `prompts`."""
    with translate_os_errors(path, "read"):
        lines = path.read_bytes().splitlines()
    texts = []
    for line_number, line in enumerate(lines, 1):
        try:
            text = orjson.loads(line)
            is_valid = (
                GeneratedText.__annotations__.keys() <= text.keys() and prompts[text["index"]].text == text["prompt"]
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            is_valid = False
        if not is_valid:
            raise InputError(f"{path}, line {line_number}: damaged, or not written by this run; choose another --out")
        texts.append(text)
    if expected_count not in (None, len(texts)):
        raise InputError(f"{path} is damaged: it has {len(texts)} of {expected_count} texts; choose another --out")
    return texts
