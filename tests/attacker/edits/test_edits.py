"""The effect and rate of each edit, and the `edit` command's output directory."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from smoothmark.cli import app
from smoothmark_attacker.edits import EDITS, compute_changed_fraction, edit, meaning_kept
from smoothmark_attacker.edits.paraphrase import PASSAGE
from smoothmark_attacker.edits.paraphraser import Paraphraser
from smoothmark_shared.errors import InputError
from smoothmark_shared.registry import Registry
from support import HUMAN_TEXT, ROOT, SMOL, read_json_lines

STORY = (
    "The old harbour town had lived on herring for three centuries. When the shoals moved north, the council "
    "had to find other work for nearly every family.\n\nSome people opened small hotels, and others left quickly."
)
WORDS = STORY.split()
CHEAP_EDITS = [name for name in EDITS.names if not EDITS.load_class(name).costly and name != "plain"]


def apply_edit(name, rate, text=STORY, **options):
    return edit([text], name, rate=rate, **options)[0]


@pytest.mark.parametrize("name", CHEAP_EDITS)
def test_edit_is_deterministic_per_seed_and_identity_at_rate_0(name):
    texts = [STORY, "", "一个没有空格的句子。", STORY]
    first = edit(texts, name, rate=0.5, seed=-1)
    assert first == edit(texts, name, rate=0.5, seed=-1)
    assert first[0] != STORY and first[1] == ""
    assert name == "truncate" or first[0] not in (first[3], apply_edit(name, 0.5, seed=2))
    assert edit(texts, name, rate=0) == texts


@pytest.mark.parametrize("name", ["swap", "replace", "typos", "homoglyphs", "invisible"])
def test_rate_is_the_fraction_of_changed_words(name):
    text = " ".join(HUMAN_TEXT.split()[:1000])
    changed = sum(
        original_word != edited_word
        for original_word, edited_word in zip(text.split(), apply_edit(name, 0.2, text).split(), strict=True)
    )
    assert changed == pytest.approx(200, abs=4)


def test_word_edits_preserve_other_words_and_paragraph_breaks():
    deleted_text = apply_edit("delete", 0.5)
    assert len(deleted_text.split()) == len(WORDS) // 2 and Counter(deleted_text.split()) <= Counter(WORDS)
    assert "\n\n" in deleted_text and "  " not in deleted_text
    assert sorted(apply_edit("swap", 1).split()) == sorted(WORDS)
    assert apply_edit("truncate", 0.75, "one two\nthree four five six seven eight") == "one two"


def test_replace_uses_synonyms_and_preserves_case():
    assert apply_edit("replace", 1, "Huge, (quickly)") == "Big, (rapidly)"


def test_paste_embeds_the_unmodified_text_in_human_text(tmp_path):
    pasted = apply_edit("paste", 0.9)
    assert STORY in pasted and len(pasted.split()) == 10 * len(WORDS)
    (human_path := tmp_path / "human.txt").write_text("mine " * 50)
    assert apply_edit("paste", 0.5, human_texts=human_path).count("mine") == len(WORDS)
    with pytest.raises(InputError, match=r"needs \d+ words of human text, and there are 50"):
        apply_edit("paste", 0.9, human_texts=human_path)


@pytest.mark.slow
def test_a_real_instruction_model_paraphrases():
    sentence = STORY.split("\n")[0]
    title, rewritten = apply_edit("paraphrase", 1, f"A title\n\n{sentence}", paraphraser=SMOL).split("\n\n", 1)
    assert title == "A title" and rewritten != sentence
    assert meaning_kept([sentence], [rewritten])[0] > 0


@given(st.lists(st.sampled_from(["word", "x" * 300, " ", ". ", "\n", "\r\n", "。"]), max_size=200).map("".join))
def test_passages_are_bounded_and_omit_only_whitespace(text):
    pieces = PASSAGE.split(text)
    assert not "".join(pieces[::2]).strip()
    assert all(len(passage) <= 400 for passage in pieces[1::2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": "nope"}, "choose from delete"),
        ({"edit": "delete", "rate": 20}, "rate: Input should be less"),
        ({"edit": "delete", "paraphraser": SMOL}, "has no option 'paraphraser'"),
        ({"edit": "paste", "rate": 1}, "below 1"),
    ],
)
def test_invalid_option_error_names_the_option(options, message):
    with pytest.raises(InputError, match=message):
        edit([STORY], **options)


def test_documented_plugin_receives_its_options(tmp_path, monkeypatch):
    (tmp_path / "filler.py").write_text((ROOT / "docs/python.md").read_text().split("```python")[-1].split("```")[0])
    (package := tmp_path / "filler-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: filler\nVersion: 1")
    (package / "entry_points.txt").write_text("[smoothmark.edits]\nfiller = filler:Filler")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("smoothmark_attacker.edits.api.EDITS", Registry("edit", "smoothmark.edits", {}))
    (source := tmp_path / "essay.txt").write_text("so I\nsaid")
    flags = ["--edit", "filler", "--rate", "1", "--option", "word=um", "--no-measure", "--out", str(tmp_path / "out")]
    assert CliRunner().invoke(app, ["edit", str(source), *flags]).exit_code == 0
    assert [row["text"] for row in read_json_lines(tmp_path / "out/texts.jsonl")] == ["so um I\nsaid um"]


def test_command_preserves_ids_and_rejects_another_runs_directory(tmp_path):
    (source := tmp_path / "texts.jsonl").write_text(json.dumps({"id": "a7", "text": STORY, "token_ids": [1]}))

    def run_typos(output_directory, rate):
        return CliRunner().invoke(
            app, ["edit", str(source), "--edit", "typos", "--rate", rate, "--out", str(output_directory)]
        )

    assert "Meaning kept: " in run_typos(tmp_path / "out", "0.3").output
    (row,) = read_json_lines(tmp_path / "out/texts.jsonl")
    assert (row["id"], row["original"], row["text"]) == ("a7", STORY, apply_edit("typos", 0.3))
    assert "token_ids" not in row and 0 <= row["entailed_fraction"] <= row["meaning_kept"] <= 1
    assert run_typos(tmp_path / "out", "0.3").exit_code == 0
    for output_directory in (tmp_path, tmp_path / "out"):
        assert "another run" in str(run_typos(output_directory, "0.4").exception)


NON_LATIN_TEXTS = [
    "Утром рыбаки вышли в море, хотя ветер дул с севера и небо было серым.",
    "يذهب الصيادون في كل يوم إلى البحر لكن الرياح كانت قوية هذه الليلة",
    "어부들은 아침에 바다로 나갔지만 바람이 북쪽에서 불고 하늘은 흐렸다",
    "Οι ψαράδες βγήκαν στο πέλαγος νωρίς το πρωί με τον βοριά",
]


def run_edit(source, output_directory, name, *flags):
    arguments = ["edit", source, "--edit", name, "--no-measure", "--out", output_directory, *flags]
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("name", CHEAP_EDITS)
def test_changed_fraction_matches_rate_on_english(name):
    text = " ".join(HUMAN_TEXT.split()[:1000])
    assert compute_changed_fraction(text, apply_edit(name, 0.2, text)) == pytest.approx(0.2, abs=0.01)
    assert compute_changed_fraction(text, text) == 0


@pytest.mark.parametrize("text", NON_LATIN_TEXTS, ids=["russian", "arabic", "korean", "greek"])
def test_homoglyphs_apply_to_other_scripts_and_replace_reports_that_it_does_not(tmp_path, text):
    (source := tmp_path / "essay.txt").write_text(text)
    for name, expected_fraction in (("homoglyphs", 0.5), ("replace", 0)):
        result = run_edit(source, tmp_path / name, name)
        (row,) = read_json_lines(tmp_path / name / "texts.jsonl")
        assert row["changed_fraction"] == pytest.approx(expected_fraction, abs=0.06)
        assert ("did not apply" in result.output) == (expected_fraction == 0)


def test_invalid_rows_are_recorded_and_the_others_are_edited(tmp_path):
    lines = ['{"id": "a", "text": null}', json.dumps({"id": 10**30, "text": STORY}), '{"text": "trunc']
    (source := tmp_path / "input.jsonl").write_text("\n".join(lines))
    assert "rows not read: 2" in str(run_edit(source, tmp_path / "out", "delete").exception)
    first, second, third = read_json_lines(tmp_path / "out/texts.jsonl")
    assert (first["id"], first["text"], second["id"], second["original"]) == ("a", None, str(10**30), STORY)
    assert "line 1: 'text' is not text" in first["error"] and "line 3: not valid JSON" in third["error"]


@pytest.mark.parametrize("name", ["texts.jsonl", "summary.json"])
@pytest.mark.parametrize("has_previous_run", [False, True])
def test_user_files_and_modified_results_are_not_overwritten(tmp_path, name, has_previous_run):
    (source := tmp_path / "essay.txt").write_text(STORY)
    content = '{"format_version": 1}'
    if has_previous_run:
        assert run_edit(source, tmp_path, "delete").exit_code == 0
        content = (tmp_path / name).read_text().replace("{", '{"note": "reviewed",', 1)
    (tmp_path / name).write_text(content)
    assert "choose another --out" in str(run_edit(source, tmp_path, "delete").exception)
    assert (tmp_path / name).read_text() == content


@pytest.mark.slow
def test_interrupted_paraphrase_resumes_at_the_unfinished_passages(tmp_path, monkeypatch):
    text = "The harbour was closed on Monday.\nThe council met again in May."
    started_indices, start_completion = [], Paraphraser._start_completion

    def start_or_interrupt(self, prompt, index, passage):
        started_indices.append(index)
        if len(started_indices) == 2:
            raise KeyboardInterrupt
        return start_completion(self, prompt, index, passage)

    monkeypatch.setattr("smoothmark_attacker.edits.paraphraser.MAX_BATCH_SIZE", 1)
    monkeypatch.setattr(Paraphraser, "_start_completion", start_or_interrupt)
    with pytest.raises(KeyboardInterrupt):
        edit([text], "paraphrase", paraphraser=SMOL, out=tmp_path, measure=False)
    (checkpoint,) = tmp_path.glob(".checkpoint-*")
    _, saved_passage = json.loads(checkpoint.read_text())
    checkpoint.write_text(checkpoint.read_text() + '\n["truncated')
    (resumed,) = edit([text], "paraphrase", paraphraser=SMOL, out=tmp_path, measure=False)
    assert resumed.endswith(saved_passage)
    assert edit([text], "paraphrase", paraphraser=SMOL, out=tmp_path, measure=False) == [resumed]
    assert started_indices == [1, 0, 0]
