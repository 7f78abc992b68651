"""The output directory: prompts' columns, damaged files, failed writes and files that the user owns."""

import errno
import os
import re
import shutil
from functools import partial
from pathlib import Path

import pytest

from smoothmark_attacker import BudgetExhausted, generate, infer, recover
from smoothmark_attacker.client import request_log
from smoothmark_shared.errors import InputError, SmoothmarkError, StorageError
from support import PROMPTS, read_json_lines, start_server

RUN_FILES = ["run.json", "summary.json", "ledger.jsonl", "journal.sqlite", "texts.jsonl", "inference.npz"]
USER_CONTENT = b'{"text": "my own notes"}'


@pytest.fixture(scope="module")
def options(tiny):
    with start_server(tiny) as server:
        yield {"url": server.url, "reference": tiny}


@pytest.fixture(scope="module")
def generate_texts(options):
    return partial(generate, method="resample", max_tokens=5, batch_size=2, ignore_eos=True, **options)


@pytest.fixture(scope="module")
def stored_runs(generate_texts, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    assert len(generate_texts(PROMPTS, out=directory / "unfinished", max_queries=25).texts) in (2, 3)
    generate_texts(PROMPTS, out=directory / "finished")
    return directory


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "id,prompt,topic,Text\n007,Rain,sky,old\n", {"id": "007", "topic": "sky", "input_Text": "old"}),
        ("a.jsonl", '{"id": 4, "prompt": "Rain", "index": 9, "tags": [1]}', {"id": 4, "input_index": 9, "tags": [1]}),
        ("a.jsonl", f'{{"id": {10**29}, "prompt": "Rain", "n": {10**29}}}', {"id": str(10**29), "n": str(10**29)}),
        ("a.txt", "Rain", {}),
    ],
)
def test_prompt_columns_are_copied_to_the_output(generate_texts, tmp_path, name, content, expected):
    (path := tmp_path / name).write_text(content)
    result = generate_texts(path, out=tmp_path / "out")
    (row,) = read_json_lines(tmp_path / "out/texts.jsonl")
    assert [row] == result.texts
    assert (row["index"], row["prompt"], len(row["token_ids"])) == (0, "Rain", 5)
    assert dict(list(row.items())[5:]) == expected


@pytest.mark.parametrize("fraction", [0, 0.5, 0.9])
@pytest.mark.parametrize(
    "name",
    [
        *(f"unfinished/{name}" for name in ("journal.sqlite", "ledger.jsonl", "run.json", "summary.json")),
        *(f"finished/{name}" for name in ("texts.jsonl", "ledger.jsonl")),
    ],
)
def test_error_names_a_truncated_file(generate_texts, stored_runs, tmp_path, name, fraction):
    path = shutil.copytree(stored_runs, tmp_path / "runs") / name
    os.truncate(path, int(path.stat().st_size * fraction))
    with pytest.raises(SmoothmarkError, match=re.escape(str(path))) as error:
        generate_texts(PROMPTS, out=path.parent)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", ["logprobs.npy.unfinished", "logprobs.npy"])
def test_error_names_a_truncated_logprobs_file(options, tmp_path, name):
    with pytest.raises(BudgetExhausted):
        recover(PROMPTS, out=tmp_path, max_queries=70, **options)
    if name == "logprobs.npy":
        recover(PROMPTS, out=tmp_path, **options)
    os.truncate(tmp_path / name, 500)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        recover(PROMPTS, out=tmp_path, **options)


@pytest.mark.parametrize("name", [*RUN_FILES, "logprobs.npy", "logprobs.npy.unfinished", ".lock"])
def test_user_file_in_a_new_directory_is_not_overwritten(generate_texts, tmp_path, name):
    (tmp_path / name).write_bytes(USER_CONTENT)
    with pytest.raises(InputError, match=name):
        generate_texts(PROMPTS, out=tmp_path)
    assert (tmp_path / name).read_bytes() == USER_CONTENT


@pytest.mark.parametrize("name", RUN_FILES)
def test_user_file_in_an_unfinished_run_is_not_overwritten(generate_texts, stored_runs, tmp_path, name):
    path = shutil.copytree(stored_runs / "unfinished", tmp_path / "out") / name
    path.write_bytes(USER_CONTENT)
    with pytest.raises(InputError, match=name):
        generate_texts(PROMPTS, out=path.parent)
    assert path.read_bytes() == USER_CONTENT


@pytest.mark.parametrize("out", ["file", "file/out"])
def test_error_names_an_output_directory_that_is_a_file(generate_texts, tmp_path, out):
    (tmp_path / "file").write_bytes(USER_CONTENT)
    with pytest.raises(SmoothmarkError, match=re.escape(str(tmp_path / out))):
        generate_texts(PROMPTS, out=tmp_path / out)
    assert (tmp_path / "file").read_bytes() == USER_CONTENT


@pytest.mark.parametrize("name", ["ledger.jsonl", "texts.jsonl", "summary.json"])
def test_full_disk_error_names_the_file_and_the_run_resumes(generate_texts, tmp_path, monkeypatch, name):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    replace = Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda old, new: raise_disk_full() if new.name == name else replace(old, new))
        if name == "ledger.jsonl":
            patch.setattr(request_log, "FileIO", type("FullFile", (request_log.FileIO,), {"write": raise_disk_full}))
        with pytest.raises(StorageError, match=re.escape(f"cannot write {tmp_path / name}: No space left")):
            generate_texts(PROMPTS, out=tmp_path)
    assert not list(tmp_path.glob(".*.draft"))
    assert len(generate_texts(PROMPTS, out=tmp_path).texts) == len(PROMPTS)


def test_estimate_file_has_mode_600_before_it_is_renamed(options, tmp_path, monkeypatch):
    modes, replace = {}, Path.replace

    def record_mode(temporary_path, target):
        modes[target.name] = temporary_path.stat().st_mode & 0o777
        return replace(temporary_path, target)

    (tmp_path / ".inference.npz.draft").touch(0o644)  # As left by a killed process.
    monkeypatch.setattr(Path, "replace", record_mode)
    infer(out=tmp_path, **options)
    assert modes["inference.npz"] == 0o600
