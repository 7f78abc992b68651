"""Reads a task's prompts and expected answers, and grades completions by comparing text. No completion is executed."""

import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from smoothmark_audit.scenario import Scenario
from smoothmark_shared.errors import InputError
from smoothmark_shared.table_files import find_field
from smoothmark_shared.text_files import PROMPT_FIELDS, TextRow, read_rows, select_fields

ANSWER_FIELDS = ("answer", "expected", "expected_answer", "target")
FINAL_ANSWER_MARKER = "####"  # GSM8K writes it between the solution and the answer.
NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")
# A spreadsheet's decimal comma, spaced thousands, exponent and accounting negatives, which `NUMBER` would misread.
FORMATTED_NUMBER = re.compile(
    r"-?(?:[\d.\s]+,\d+|\d{1,3}(?:\s\d{3})+(?:\.\d+)?|[\d.]+[eE][+-]?\d+)|\([\d.,]+\)|[\d.,]+-"
)


@dataclass(frozen=True)
class Task:
    rows: list[TextRow]
    answers: list[str] | None  # None if the file has no answer column, as in HumanEval.
    matches_number: bool

    def grade_completion(self, index: int, completion: str) -> bool | None:
        if self.answers is None:
            return None
        expected = self.answers[index]
        if self.matches_number:
            return find_last_number(completion) == find_last_number(expected)
        # A base model continues after its answer, so only as many lines as the answer has are compared.
        expected_lines = [line.strip() for line in expected.splitlines()]
        return [line.strip() for line in completion.strip().splitlines()[: len(expected_lines)]] == expected_lines


def find_last_number(text: str) -> Decimal | None:
    numbers = NUMBER.findall(text.replace("\N{MINUS SIGN}", "-").replace("-$", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def read_task(scenario: Scenario) -> Task | None:
    if not scenario.task:
        return None
    rows = read_rows(Path(scenario.task), select_fields(scenario.prompt_field, (*PROMPT_FIELDS, "question")))
    fields = (scenario.answer_field.strip().casefold(),) if scenario.answer_field else ANSWER_FIELDS
    values = [_get_answer(row, fields) for row in rows]
    if not scenario.answer_field and all(value is None for value in values):
        return Task(rows, None, False)
    answers = []
    for row, value in zip(rows, values, strict=True):
        if not value:
            raise InputError(f"{row.location}: expected an answer in the field {' or '.join(map(repr, fields))}")
        if scenario.task_match == "last-number" and find_last_number(value) is None:
            raise InputError(f"{row.location}: task_match is last-number, but the answer has no number")
        answers.append(value)
    final_answers = (answer.rpartition(FINAL_ANSWER_MARKER)[2].strip() for answer in answers)
    others = [(row, answer) for row, answer in zip(rows, final_answers, strict=True) if not NUMBER.fullmatch(answer)]
    if others and scenario.task_match != "exact" and all(FORMATTED_NUMBER.fullmatch(answer) for _, answer in others):
        row, answer = others[0]
        raise InputError(
            f"{row.location}: the answer {answer!r} is ambiguous; write a number as in -1234.5, "
            "or compare text with --task-match exact"
        )
    is_numeric = not others
    return Task(rows, answers, is_numeric if scenario.task_match == "auto" else scenario.task_match == "last-number")


def _get_answer(row: TextRow, fields: tuple[str, ...]) -> str | None:
    index = find_field(list(row.columns), fields, row.location)
    value = None if index is None else list(row.columns.values())[index]
    if isinstance(value, list | dict):
        raise InputError(f"{row.location}: the answer must be one string or number; select another with --answer-field")
    if isinstance(value, float):  # The repr of a small float has an exponent.
        return format(Decimal(repr(value)), "f")
    return None if value is None else str(value).strip()
