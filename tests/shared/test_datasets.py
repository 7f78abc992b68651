"""Reading datasets, chat logs and batch outputs as rows."""

import datetime
import gzip
import json

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from smoothmark_shared import text_files
from smoothmark_shared.errors import InputError
from smoothmark_shared.text_files import TEXT_FIELDS, read_rows, select_fields

pytestmark = pytest.mark.quick

ROWS = [{"id": 7, "Question": "One", "tags": ["a"]}, {"id": 8, "Question": "Två", "tags": []}]
USER, SYSTEM = {"role": "user", "content": "Why?"}, {"role": "system", "content": "Be brief."}
FIRST, SECOND = {"role": "assistant", "content": "a"}, {"role": "assistant", "content": [{"type": "text", "text": "b"}]}
CHAT_RESPONSE = {"id": "x", "choices": [{"index": 0, "message": FIRST}, {"index": 1, "message": SECOND}]}


def save_dataset(directory, rows):
    """Write the layout of `datasets.Dataset.save_to_disk`, with one shard for each row."""
    directory.mkdir(parents=True)
    schema, names = pa.Table.from_pylist(rows).schema, [f"data-{index}.arrow" for index in range(len(rows))]
    for name, row in zip(names, rows, strict=True):
        with pa.ipc.new_stream(directory / name, schema) as writer:
            writer.write_table(pa.Table.from_pylist([row], schema))
    (directory / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names]}))
    (directory / "dataset_info.json").write_text("{}")


WRITERS = {
    "a.parquet": lambda path, rows: parquet.write_table(pa.Table.from_pylist(rows), path),
    "a.arrow": lambda path, rows: feather.write_feather(pa.Table.from_pylist(rows), path),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    "saved": save_dataset,
    "pandas.json": lambda path, rows: pd.DataFrame(rows).to_json(path),
    "utf16.json": lambda path, rows: path.write_text(json.dumps(rows), "utf-16"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_yields_the_named_field_and_retains_other_columns(tmp_path, name):
    WRITERS[name](path := tmp_path / name, ROWS)
    rows = read_rows(path, select_fields("Question", TEXT_FIELDS))
    assert [(row.id, row.text, row.columns) for row in rows] == [(7, "One", {"tags": ["a"]}), (8, "Två", {"tags": []})]
    with pytest.raises(InputError, match=r"--prompt-field .* It has: id, Question, tags"):
        read_rows(path)


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.jsonl.gz"])
def test_size_limit_applies_to_decompressed_bytes_and_truncation_is_reported(tmp_path, monkeypatch, name):
    WRITERS[name](path := tmp_path / name, [{"prompt": "a" * 100_000}] * 20)
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 1 << 20)
    monkeypatch.setattr(text_files.read_bytes, "__defaults__", (1 << 20,))
    assert path.stat().st_size < 1 << 20
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read_rows(path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match="damaged"):
        read_rows(path)


def test_arrow_values_become_json_and_several_splits_are_refused(tmp_path):
    save_dataset(tmp_path / "train", [{"prompt": "é".encode(), "day": datetime.date(2020, 1, 2), "image": b"\xff"}])
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train"]}')
    assert read_rows(tmp_path)[0].text == "é"
    assert read_rows(tmp_path)[0].export_columns({"day"}) == {"input_day": "2020-01-02", "image": "/w=="}
    (tmp_path / "dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    with pytest.raises(InputError, match="splits train, test"):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    "values",
    [
        [CHAT_RESPONSE],
        [{"choices": [{"index": 0, "text": "a"}, {"index": 1, "text": "b"}]}],
        [{"custom_id": "r", "response": {"status_code": 200, "body": CHAT_RESPONSE}, "error": None}],
        [{"result": {"message": FIRST}}, {"type": "message", **SECOND}],
        [{"text": {"format": {}}, "output": [{"type": "reasoning"}, FIRST, SECOND]}],
        [{"messages": [SYSTEM, USER, FIRST, USER, SECOND]}],
        [[SYSTEM, USER, FIRST, USER, SECOND]],
        [SYSTEM, USER, FIRST, USER, SECOND],
        [[{"conversations": [{"from": "human", "value": "?"}, {"from": "gpt", "value": text}]} for text in "ab"]],
        [{"prefix": "?", "gold_completion": "x", "gen_completion": ["a", "b"]}],
    ],
    ids=range(10),
)
def test_chat_log_yields_one_row_per_reply(tmp_path, capsys, values):
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, values)))
    assert [row.text for row in read_rows(path, TEXT_FIELDS)] == ["a", "b"]
    assert not capsys.readouterr().err


def test_failed_batch_request_is_reported_and_nested_field_is_read(tmp_path, capsys):
    rows = [{"custom_id": "r", "response": {"body": CHAT_RESPONSE}}, {"custom_id": "s", "response": None}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert [row.id for row in read_rows(path, TEXT_FIELDS)] == ["r", "r"] and "line 2" in capsys.readouterr().err
    assert [row.text for row in read_rows(path, ["response.body.choices.0.message.content"])] == ["a"]


@pytest.mark.parametrize("name", ["messages", "prompt"])
def test_prompt_of_a_conversation_is_its_last_user_message(tmp_path, name):
    (path := tmp_path / "a.jsonl").write_text(json.dumps({name: [SYSTEM, USER], "kind": "x"}))
    assert [(row.text, row.columns) for row in read_rows(path)] == [("Why?", {"messages": [SYSTEM, USER], "kind": "x"})]
