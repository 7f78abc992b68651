"""Reading prompt files in the formats that users save, and writing CSV."""

import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_shared.errors import InputError
from smoothmark_shared.spreadsheets import encode_csv
from smoothmark_shared.text_files import read_rows

pytestmark = pytest.mark.quick

EXPECTED_PROMPTS = ["Rain, then sun", "你好; שלום"]


def read_prompts(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row.text for row in read_rows(path)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffRain, then sun\r\n\r\n  \r\n你好; שלום"),
        ("a.JSONL", '\ufeff{"Prompt": "Rain, then sun", "id": 1}\r\n\n{"prefix": "你好; שלום", "targets": []}\n'),
        ("a.csv", 'id,prompt\n1,"Rain, then sun"\n2,你好; שלום\n'),
        ("a.CSV", '\ufeffMy prompts;;\r\n\r\nID;PROMPT ;note\r\n1;Rain, then sun;\r\n;;\r\n2;"你好; שלום";x\r\n'),
        ("a.csv", "sep=\t\nprompt\tid\nRain, then sun\t1\n你好; שלום\t2"),
        ("a.csv", 'id, prompt\n1, "Rain, then sun"\n2, 你好; שלום'),
        ("a.csv", "prompt\nRain, then sun\n你好; שלום"),
        ("a.csv", "```csv\nprompt\nRain, then sun\n你好; שלום\n```\n"),
        ("a.csv", 'prompt\nRain, then sun\n"你好; שלום"'),
        ("a.csv", "My prompts\nprompt\nRain, then sun\n你好; שלום"),
        ("a.csv", "My prompts\n\nPrompt\nRain, then sun\n你好; שלום"),
        ("a.txt", 'id\tprompt\r\n1\t"Rain, then sun"\r\n2\t你好; שלום\r\n'),
        ("a.txt", "Export\t\nPrompt\tnote\nRain, then sun\t\n你好; שלום\tx"),
        ("a.txt", 'prompt\n"Rain, then sun"\n你好; שלום'),
        ("a.txt", '{"prompt": "Rain, then sun"}\n{"prompt": "你好; שלום"}'),
        ("a.json", '[\n {"prompt": "Rain, then sun"},\n {"id": 2,\n  "prompt": "你好; שלום"}\n]'),
        ("a.json", '["Rain, then sun", "你好; שלום"]'),
        ("a.json", '{"count": 2, "data": [{"prompt": "Rain, then sun"}, {"prompt": "你好; שלום"}]}'),
        ("a.jsonl", '{\n  "prompt": "Rain, then sun"\n}\n{\n  "prompt": "你好; שלום"\n}\n'),
    ],
)
def test_all_file_formats_yield_the_same_prompts(tmp_path, name, content):
    assert read_prompts(tmp_path, name, content) == EXPECTED_PROMPTS


@given(
    st.lists(
        st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")).map("x{}".format), min_size=1
    ),
    st.sampled_from(",;\t"),
)
def test_any_text_round_trips_through_csv_and_json_lines(tmp_path_factory, prompts, separator):
    directory, table = tmp_path_factory.getbasetemp(), io.StringIO()
    csv.writer(table, delimiter=separator).writerows([("id", "prompt"), *enumerate(prompts)])
    assert read_prompts(directory, "a.csv", table.getvalue()) == prompts
    assert (
        read_prompts(
            directory, "a.jsonl", "\n".join(json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in prompts)
        )
        == prompts
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": ', "line 3: not valid JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"text": "b"}', "line 2: expected an object with 'prompt'"),
        ("a.jsonl", '{"prompt": 7}', "line 1: 'prompt' is not text"),
        ("a.jsonl", '{"prompt": "\\ud800"}', "line 1: 'prompt' is not text"),
        ("a.jsonl", "[" * 100_000, "line 1: not valid JSON"),
        ("a.csv", 'id,prompt\n1,"two\nlines"\n2,a, b', "line 4: more cells"),
        ("a.csv", 'id,prompt\n1,"open', "line 2: bad quoting"),
        ("a.csv", "id,prompt\n1,", "line 2: the prompt is empty"),
        ("a.csv", "prompt,Prompt\na,b", "more than one"),
        ("a.csv", "question\na", "no header row"),
        ("a.txt", "a\né".encode("cp1252"), "line 2: not UTF-8"),
        ("a.txt", "\n", "holds no prompt"),
        ("a.json", "[]", "holds no prompt"),
        ("a.json", '[{"prompt": "a"}, 7]', "line 1, item 2: expected an object"),
        ("a.json", '{"question": "a", "tags": ["b"]}', "line 1: expected an object"),
        ("a.txt", "id\tquestion\n1\tWhy?", "looks like a table with tabs"),
        ("a.csv", "One\nTwo\nPrompt, and more\nFour", "line 3: cannot tell whether this row is the header"),
        ("a.csv", "One, a\nTwo, b\nPrompt, please\nFour, d", "line 3: cannot tell"),
        ("a.csv", "One\nTwo\nPrompt\nFour", "line 3: cannot tell"),
        ("a.csv", "Prompt, and more\nTwo, b", "line 1: cannot tell"),
    ],
    ids=range(20),
)
def test_invalid_row_is_reported_with_its_line_number(tmp_path, capsys, name, content, message):
    try:
        assert read_prompts(tmp_path, name, content) in (["a"], ["two\nlines"])
        error_text = capsys.readouterr().err
    except InputError as error:
        error_text = str(error)
    assert message in error_text


@pytest.mark.parametrize(
    ("name", "content", "invalid_lines"),
    [
        ("a.jsonl", '{"prompt": null}\n{"prompt": "a"}\n{"prompt": 7}\n{"prompt": "b"}\n{"prom', [1, 3, 5]),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt":\n{"prompt": "b"}\noops\n{"prompt": "x", "Prompt": "y"}', [2, 4, 5]),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"}\n{"prompt": "你'.encode()[:-1], [3]),
        ("a.json", '[\n {\n  "prompt": "a"\n },\n {\n  "prompt": x\n },\n {"prompt": "b"},\n {\n  "pro', [5, 9]),
        ("a.json", '[{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c', [1]),
        ("a.csv", 'id,prompt\n1,a\n2,x, y\n3,\n4,b\n5,"truncated\nin its second line', [3, 4, 6]),
        ("a.csv", 'id,prompt\n1,"unclosed\n2,a\n3,"b"\n', [2]),
        ("a.csv", "prompt\na\nb\n你".encode()[:-1], [4]),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"}\n\0\0\0', [3]),
    ],
    ids=range(9),
)
def test_invalid_rows_are_reported_and_the_others_are_read(tmp_path, capsys, name, content, invalid_lines):
    assert read_prompts(tmp_path, name, content) == ["a", "b"]
    assert list(map(int, re.findall(r", line (\d+):", capsys.readouterr().err))) == invalid_lines


@given(st.integers(0, 200), st.sampled_from([None, 2]))
def test_truncation_loses_no_complete_row(tmp_path_factory, length, indent):
    rows = [json.dumps({"prompt": f"你好 {index}"}, ensure_ascii=False, indent=indent).encode() for index in range(8)]
    content = b"\n".join(rows)[: len(rows[0]) + length]
    expected = [f"你好 {index}" for index in range(content.count(b"}"))]
    assert read_prompts(tmp_path_factory.getbasetemp(), "a.jsonl", content) == expected


@pytest.mark.parametrize(
    "lines", [["One", "Prompt, and more", "Three"], ["Prompt", "Two"], ["{a} and {b}", "[1] c"], ["\tif a:", "\tb"]]
)
def test_plain_text_resembling_a_table_or_json_is_read_as_lines(tmp_path, lines):
    assert read_prompts(tmp_path, "a.txt", "\n".join(lines)) == lines


def test_row_ids_are_preserved(tmp_path):
    (table := tmp_path / "a.csv").write_text("ID,prompt\n007,a\n,b")
    (lines := tmp_path / "a.jsonl").write_text('{"id": 0, "prompt": "a"}\n{"prompt": "b"}')
    assert [row.id for row in read_rows(table) + read_rows(lines)] == ["007", None, 0, None]


def test_csv_escapes_formulas_and_preserves_numbers():
    content = encode_csv(["=a", "b"], [["=1+1", -2.5], [" @x", None], ["a;=b", "é"]])
    assert content.decode("utf-8-sig").splitlines() == [
        '"\'=a","b"',
        '"\'=1+1",-2.5',
        '"\' @x",""',
        '"a;=b","é"',
    ]
