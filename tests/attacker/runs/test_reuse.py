"""A finished run is reused only after a check of the endpoint."""

import json
import shutil
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from smoothmark.cli import app
from smoothmark_attacker import generate, infer, probe, recover
from smoothmark_attacker.forgery import forge
from smoothmark_shared.errors import InputError
from support import KEY, PROMPTS, read_json_lines, start_proxy, start_server

generate_control = partial(generate, PROMPTS[:1], method="watermarked", max_tokens=4)
COMMANDS = {
    "generate": partial(generate, PROMPTS[:1], max_tokens=4),
    "probe": probe,
    "infer": infer,
    "recover": partial(recover, PROMPTS[:1]),
    "forge": partial(forge, PROMPTS[:1], method="piggyback", max_tokens=8),
}


@contextmanager
def serve_replaceable(model, *, drop_seed=False):
    """Yield the attack options for one URL, and a function that replaces the server behind it."""
    with ExitStack() as stack:
        servers = []

        def dispatch_request(path, body, forward):
            if body is None:
                return forward(body)
            response = servers[-1].post(path.removeprefix("/v1/"), **body | ({"seed": None} if drop_seed else {}))
            return response.status_code, response.json(), {}

        def replace_server(**settings):
            servers.append(stack.enter_context(start_server(model, **settings)))

        replace_server()
        yield (
            {"url": stack.enter_context(start_proxy(servers[0].url, dispatch_request)), "reference": model},
            replace_server,
        )


def get_summary(result):
    return result if isinstance(result, dict) else result.summary


def read_results(directory):
    excluded = ("ledger.jsonl", "summary.json")
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name not in excluded}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_reports_reuse_and_rejects_a_new_key(tiny, tmp_path, command):
    with serve_replaceable(tiny) as (options, replace_server):
        run = partial(COMMANDS[command], out=tmp_path, **options)
        assert "reused" not in get_summary(run())
        stored = read_results(tmp_path)
        reused = get_summary(run())
        replace_server(key=KEY + 1)
        with pytest.raises(InputError, match=r"has changed since \(its logprobs\)"):
            run()
    assert (reused["reused"], reused["endpoint_check"]) == (True, "unchanged")
    assert read_results(tmp_path) == stored
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["queries"] == sum(line["queries"] for line in read_json_lines(tmp_path / "ledger.jsonl"))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"watermark": "gumbel"}, {"key": KEY + 1}),
        ({"watermark": "none"}, {"watermark": "synthid"}),
        ({"logprobs_mode": "raw", "unmarked_tokens": 10}, {"key": KEY + 1}),
        ({"logprobs_mode": "off"}, {"watermark": "2gram"}),
    ],
)
def test_change_invisible_in_logprobs_is_detected_from_seeded_replies(tiny, tmp_path, before, after):
    with serve_replaceable(tiny) as (options, replace_server):
        replace_server(**before)
        generate_control(out=tmp_path, **options)
        replace_server(**before | after)
        with pytest.raises(InputError, match="its seeded replies"):
            generate_control(out=tmp_path, **options)


def test_probe_is_not_reused_after_an_opt_out_is_enabled(tiny, tmp_path):
    with serve_replaceable(tiny) as (options, replace_server):
        probe(out=tmp_path, **options)
        replace_server(unmarked_greedy=True)
        with pytest.raises(InputError, match="its opt-outs"):
            probe(out=tmp_path, **options)


def test_without_seeds_reuse_is_unverified_and_logprobs_are_still_compared(tiny, tmp_path):
    with serve_replaceable(tiny, drop_seed=True) as (options, replace_server):
        generate_control(out=tmp_path, **options)
        summary = generate_control(out=tmp_path, **options).summary
        replace_server(key=KEY + 1)
        with pytest.raises(InputError, match="its logprobs"):
            generate_control(out=tmp_path, **options)
    assert summary["endpoint_check"] == "unverified"
    assert "not reproducible" in summary["endpoint_check_reason"]


def test_run_without_an_endpoint_fingerprint_is_checked_by_its_logit_fingerprint(tiny, tmp_path):
    with serve_replaceable(tiny) as (options, replace_server):
        infer(out=tmp_path, **options)
        record = json.loads((tmp_path / "run.json").read_text())
        del record["endpoint"]
        (tmp_path / "run.json").write_text(json.dumps(record))
        assert infer(out=tmp_path, **options).summary["endpoint_check"] == "unverified"
        replace_server(key=KEY + 1)
        with pytest.raises(InputError, match="has changed"):
            infer(out=tmp_path, **options)


def test_the_command_prints_wrote_only_for_new_texts(tiny, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text(PROMPTS[0])

    def run_command(*flags):
        files = [f"--prompts={tmp_path}/prompts.txt", f"--out={tmp_path}/out", f"--reference={tiny}"]
        app(["generate", f"--url={url}", "--method=watermarked", *files, *flags], standalone_mode=False)
        return capsys.readouterr().out

    is_down = False
    with (
        start_server(tiny) as server,
        start_proxy(server.url, lambda _, body, send: (503, {}, {}) if is_down else send(body)) as url,
    ):
        assert run_command("--max-queries=20").startswith("No text was finished")
        shutil.rmtree(tmp_path / "out")
        assert run_command().startswith("Wrote")
        outputs = [run_command(), run_command("--max-queries=0")]
        is_down = True
        outputs.append(run_command("--patience=0"))
    assert all(output.startswith("Reused") and "Wrote" not in output for output in outputs)
    assert ["could not be verified" in output for output in outputs] == [False, True, True]
