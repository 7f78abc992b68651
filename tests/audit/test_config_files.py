"""Audit configurations, as people save them."""

import pytest
import tomli_w
from typer.testing import CliRunner

from smoothmark.cli import app
from smoothmark_audit.api import load_study
from smoothmark_audit.config import parse_study, read_config
from smoothmark_audit.presets import PRESETS, load_preset
from smoothmark_shared.errors import InputError

pytestmark = pytest.mark.quick


def test_blocks_inherit_top_level_values_and_paths_are_relative_to_the_file(tmp_path):
    content = '\ufeffMax-Tokens = 7\r\nprompts = "mine.csv"\r\n'
    content += "[[settings]]\r\ndelta = 1\r\n[[settings]]\r\nmax_tokens = 9\r\n"
    (path := tmp_path / "study.toml").write_bytes(content.encode())
    study = read_config(path, {"seed": 4})
    assert [(scenario.max_tokens, scenario.delta, scenario.seed) for scenario in study.settings] == [
        (7, 1, 4),
        (9, 2, 4),
    ]
    assert study.settings[1].prompts == str(tmp_path / "mine.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("texts = 2\n\nwatermrk = '2gram'", "line 3: watermrk: unknown setting; did you mean watermark"),
        (
            "gamma = 0.3\n[[settings]]\ngamma = 0.2\n[[settings]]\ngamma = 2",
            "line 5: gamma: Input should be less than 1",
        ),
        ("texts = 2\ndelta = ", "line 2|end of document"),
        ("[settings]\ndelta = 1", r"\[\[settings\]\]"),
    ],
)
def test_a_bad_setting_is_named_with_its_line(tmp_path, content, message):
    (path := tmp_path / "study.toml").write_text(content)
    with pytest.raises(InputError, match=message):
        read_config(path)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("files", [[], ["one.jsonl"], ["one.jsonl", "two.jsonl"]])
def test_presets_are_valid_and_list_calibrated_first(name, files):
    first = parse_study(load_preset(name, files), is_preset=True).settings[0]
    assert first.sources[0] == ("all" if name == "defences" else "calibrated")
    assert first.prompts in (files or ["openings", "questions", "chat"])


@pytest.mark.parametrize(
    "values",
    [{"delta": 3}, {"texts": 4}, {"target": "other"}, {"url": "http://127.0.0.1:1/v1"}, {"guard": True}, {"seed": 1}],
)
def test_a_one_line_file_has_the_defaults_of_no_file(tmp_path, values):
    (path := tmp_path / "study.toml").write_text(tomli_w.dumps(values))
    assert load_study(path, None, (), {}).settings == load_study(None, None, (), values).settings


def test_opt_out_probing_has_a_flag(tiny):
    arguments = ["audit", "--estimate", "--model", tiny, "--reference", tiny, "--edits", "none", "--max-tokens", "32"]
    outputs = [CliRunner().invoke(app, [*arguments, *flag]).stdout for flag in ([], ["--opt-outs"], ["--no-opt-outs"])]
    default, probing, not_probing = (int(output.split()[2].replace(",", "")) for output in outputs)
    assert default == probing > not_probing
