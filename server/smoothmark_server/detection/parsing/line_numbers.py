"""Finding the running line numbers of a manuscript or legal filing."""

import re
from collections.abc import Callable

# A list's numbers are followed by punctuation, so they do not match.
LEADING_NUMBER = re.compile(r"^[ \t]*+(\d{1,5})(?:[ \t]+|\n|\Z)", re.MULTILINE)
TRAILING_NUMBER = re.compile(r" (\d{1,5})$", re.MULTILINE)
LINE_NUMBER_PATTERNS = (LEADING_NUMBER, TRAILING_NUMBER)
STEPS = (1, 5, 10)  # Every line is numbered, or every fifth or tenth.
MIN_RUN_LENGTH = 4


def create_line_number_remover(text: str, pattern: re.Pattern[str]) -> Callable[[re.Match[str]], str] | None:
    """Return a replacer that deletes the matches of `pattern` that count the lines of `text`, or None if none do."""
    runs: dict[tuple[int, int], tuple[int, list[int]]] = {}  # (step, next number) → (last line index, offsets)
    offsets: set[int] = set()
    line_index = previous_offset = 0
    for match in pattern.finditer(text):
        line_index, previous_offset = line_index + text.count("\n", previous_offset, match.start()), match.start()
        for step in STEPS:
            last_line_index, run = runs.pop((step, int(match[1])), (line_index, []))
            # Empty lines may be unnumbered, or numbered but absent from the extracted text.
            if not step / 2 <= line_index - last_line_index <= 2 * step + 1:
                run = []
            run.append(match.start())
            runs[step, int(match[1]) + step] = line_index, run
            if len(run) >= MIN_RUN_LENGTH:
                offsets.update(run[-MIN_RUN_LENGTH:])
    return (lambda match: "" if match.start() in offsets else match[0]) if offsets else None


def remove_line_numbers(text: str) -> str:
    for pattern in LINE_NUMBER_PATTERNS:
        if remover := create_line_number_remover(text, pattern):
            text = pattern.sub(remover, text)
    return text
