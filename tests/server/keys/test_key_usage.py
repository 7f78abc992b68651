"""Recorded keys as `serve`, `detect` and the commands use them."""

import json
import shutil
import socket
import sys

import httpx
import pytest

from smoothmark import InputError, detect, estimate, list_keys, retire_key, serve
from smoothmark.cli import main
from smoothmark_server.keys.records import process_secrets
from smoothmark_server.keys.registration import record_served_watermark
from smoothmark_server.keys.storage import get_key_path
from smoothmark_server.watermarks.settings import WatermarkSettings
from support import HUMAN_TEXT, build_tiny_study

KEY = 4481891911369680483
UNWATERMARKED_TEXT = HUMAN_TEXT[:600]


@pytest.fixture
def run_command(monkeypatch, capsys):
    def run_main(*arguments):
        monkeypatch.setattr(sys, "argv", ["smoothmark", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_main


def generate_text(server):
    letters = [server.engine.vocabulary.encode(letter, as_prompt=False)[0] for letter in "0123456789ABCDEFGHJKQXZ"]
    # These tokens survive decoding and encoding, unlike a random model's arbitrary bytes.
    body = {"model": server.model, "prompt": "The", "max_tokens": 150, "seed": 1, "ignore_eos": True}
    body["logit_bias"] = dict.fromkeys(letters, 50)
    return httpx.post(f"{server.url}/completions", json=body).json()["choices"][0]["text"]


def test_admin_route_agrees_with_detect_after_restarts_with_other_keys(tiny):
    settings = {"model": tiny, "cache_mb": 16, "delta": 8, "admin_key": "admin"}
    with serve(**settings, watermark="2gram") as server:
        generated_key_text = generate_text(server)
    with serve(**settings, watermark="2gram", key=KEY) as server:
        provided_key_text = generate_text(server)
    assert detect(provided_key_text).watermarked, "the serving process retains the key in memory"
    process_secrets.clear()
    with serve(**settings, watermark="keyed") as server:
        texts = [generate_text(server), generated_key_text, provided_key_text]

        def post_text(text):
            url = server.url.removesuffix("/v1") + "/admin/detect"
            return httpx.post(url, json={"text": text}, headers={"Authorization": "Bearer admin"}).json()

        responses = [post_text(text) for text in texts]
        assert responses == json.loads(json.dumps([verdict.to_json() for verdict in detect(texts)]))
        assert [response["finding"] for response in responses] == ["watermarked", "watermarked", "inconclusive"]
        assert detect(provided_key_text, key=KEY).watermarked
        retire_key(2)
        assert post_text(provided_key_text)["finding"] == "no evidence"


@pytest.mark.parametrize("cause", ["key", "model", "plug-in"])
def test_unavailable_watermark_is_named_and_the_others_are_tested(cause, tiny, tmp_path, run_command):
    model = shutil.copytree(tiny, tmp_path / "model")
    record_served_watermark(WatermarkSettings(watermark="2gram", key=KEY if cause == "key" else None), str(model))
    process_secrets.clear()
    if cause == "model":
        model.rename(tmp_path / "moved")
    if cause == "plug-in":
        get_key_path().write_text(get_key_path().read_text().replace("2gram", "uninstalled"))
    with pytest.raises(InputError, match="cannot test watermark 1"):
        detect(UNWATERMARKED_TEXT)
    record_served_watermark(WatermarkSettings(watermark="keyed"), tiny)
    (path := tmp_path / "text.txt").write_text(UNWATERMARKED_TEXT)
    exit_code, output, _ = run_command("detect", path, "--json")
    verdict = json.loads(output)
    assert (exit_code, verdict["finding"], verdict["watermarked"]) == (1, "inconclusive", None)
    assert (verdict["marks_tried"], len(verdict["untested_marks"])) == (1, 1)
    assert "Not tested for watermark 1" in verdict["sentence"] and "no evidence" not in verdict["sentence"]
    retire_key(1)
    assert run_command("detect", path)[0] == 0


def test_audit_requires_the_key_of_the_most_recent_watermark(tiny):
    record_served_watermark(WatermarkSettings(), tiny)
    record_served_watermark(WatermarkSettings(watermark="2gram", key=KEY), tiny)
    process_secrets.clear()
    with pytest.raises(InputError, match=r"cannot audit watermark 2.*--key"):
        estimate(build_tiny_study(tiny, target=None, url="http://127.0.0.1:1/v1"))


def test_refused_settings_record_nothing(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("SMOOTHMARK_GUARD_POLICY", str(tmp_path / "absent.toml"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for settings in (
            {"watermark": "2gram", "key": 2**32},
            {"watermark": "sglang", "watermark_config": {"key_b": "2"}, "key_count": 2},
            {"guard": True},
            {"port": listener.getsockname()[1]},
        ):
            with pytest.raises(InputError), serve(model=tiny, **settings):
                pass
    assert not get_key_path().exists()


@pytest.mark.parametrize("command", ["serve", "detect", "audit"])
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--key", KEY**2], "key: must fit a 64-bit integer"),
        (["--key", f"{KEY}f"], "key: Input should be a valid integer"),
        (["--watermark", f'{{"key": {KEY}}}'], "unknown watermark"),
        (["--watermark", "{key:", f"{KEY}}}"], "unknown watermark"),
        (["--watermark", KEY], "unknown watermark"),
        (["--watermark-config", "{key:", f"{KEY}}}"], "single quotes"),
        (["--watermark-config", "context_width:4", f"key:{KEY}"], "single quotes"),
        (
            ["--watermark", "kgw", "--watermark-config", f'{{"hash_key": {KEY}, "gamma": 0.25}}', "--gamma", 0.5],
            "differ",
        ),
    ],
)
def test_invalid_argument_gives_one_line_without_the_key(command, arguments, cause, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exit_code, _, error = run_command(command, *["-"] * (command == "detect"), *arguments)
    assert exit_code and cause in error and error.count("\n") == 1
    assert str(KEY) not in error and str(KEY**2) not in error


def test_extra_argument_is_not_quoted(run_command):
    exit_code, _, error = run_command("serve", KEY)
    assert exit_code == 2 and "extra argument" in error and str(KEY) not in error


def test_keys_commands_print_no_key(run_command):
    assert "No watermarks" in run_command("keys", "list")[1]
    record_served_watermark(WatermarkSettings(watermark="2gram"), "a-model")
    results = [run_command("keys", *command.split()) for command in ("rotate", "retire 1", "list", "restore 1")]
    assert [exit_code for exit_code, *_ in results] == [0] * 4
    assert "retired" in results[2][1]
    results += [run_command("keys", "list", "--json"), run_command("keys", "retire", KEY)]
    assert [row["status"] for row in json.loads(results[-2][1])] == ["rotated", "active"]
    assert results[-1][0] == 1 and len(list_keys()) == 2
    for key in (KEY, *(record["key"] for record in json.loads(get_key_path().read_text())["marks"])):
        assert str(key) not in str(results)
