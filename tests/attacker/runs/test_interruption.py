"""Processes that are interrupted in each way, then resumed with the same command."""

import json
import resource
import signal
import subprocess
from itertools import count

import pytest

from smoothmark_attacker import generate
from support import (
    KEY,
    PROMPTS,
    SMOOTHMARK,
    find_free_port,
    read_json_lines,
    run_cli,
    start_proxy,
    start_server,
    start_server_process,
    wait_until,
)

OPTIONS = {"max_tokens": 30, "batch_size": 2, "ignore_eos": True}


def build_arguments(url, reference, directory, *extra_flags):
    (directory / "prompts.txt").write_text("\n".join(PROMPTS))
    flags = ["--max-tokens=30", "--batch-size=2", "--ignore-eos", *extra_flags]
    return [
        "generate",
        f"--url={url}",
        f"--reference={reference}",
        f"--prompts={directory}/prompts.txt",
        f"--out={directory}/out",
        *flags,
    ]


def start_process(command):
    # A shell's background jobs inherit an ignored SIGINT.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    return subprocess.Popen(
        [*SMOOTHMARK, *command], stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True, **options
    )


def wait_for_requests(directory, min_count):
    request_log = directory / "out/ledger.jsonl"
    wait_until(lambda: request_log.exists() and request_log.read_bytes().count(b'"generate"') >= min_count)


def assert_resumed(directory, uninterrupted):
    summary, request_log = (
        json.loads((directory / "out/summary.json").read_text()),
        read_json_lines(directory / "out/ledger.jsonl"),
    )
    assert read_json_lines(directory / "out/texts.jsonl") == uninterrupted.texts
    assert summary["complete"]
    assert summary["queries"] == sum(line["queries"] for line in request_log)
    assert summary["queries"] - summary["phases"]["fingerprint"]["queries"] < 1.1 * uninterrupted.summary["queries"]
    return summary, request_log


@pytest.mark.parametrize(
    ("stop_signal", "watermark"),
    [(signal.SIGKILL, "unigram"), pytest.param(signal.SIGINT, "2gram", marks=pytest.mark.slow)],
)
def test_run_resumes_after_a_signal(tiny, stop_signal, watermark, tmp_path):
    processes, request_indices = [], count(1)

    def send_signal_once(path, body, forward):
        if processes and next(request_indices) == signal_index:
            processes[0].send_signal(stop_signal)
        return forward(body)

    with start_server(tiny, watermark) as server, start_proxy(server.url, send_signal_once) as url:
        uninterrupted = generate(PROMPTS, url=url, reference=tiny, **OPTIONS)
        signal_index = uninterrupted.summary["requests"] - uninterrupted.summary["phases"]["generate"]["requests"] // 4
        with start_process(build_arguments(url, tiny, tmp_path)) as process:
            processes.append(process)
            assert process.wait() != 0
            assert "Traceback" not in process.stderr.read()
        assert len(read_json_lines(tmp_path / "out/texts.jsonl")) == 2
        generate(PROMPTS, url=url, reference=tiny, out=tmp_path / "out", **OPTIONS)
        server_queries = server.get_usage()["queries"] - uninterrupted.summary["queries"]
    summary, request_log = assert_resumed(tmp_path, uninterrupted)
    # A request in flight at the kill is logged at its maximum cost, whether or not it arrived.
    assert (
        0
        <= summary["queries"] - server_queries
        <= sum(line["queries"] for line in request_log if line["status"] is None)
    )


@pytest.mark.slow
def test_run_resumes_after_a_full_disk(tiny, tmp_path):
    with start_server(tiny) as server:
        uninterrupted = generate(PROMPTS, url=server.url, reference=tiny, method="resample", **OPTIONS)
        command = build_arguments(server.url, tiny, tmp_path, "--method=resample")
        full_disk_result = run_cli(
            *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
        )
        assert (full_disk_result.returncode, len(full_disk_result.stderr.splitlines())) == (1, 1)
        assert str(tmp_path / "out") in full_disk_result.stderr
        assert server.get_usage()["queries"] > uninterrupted.summary["queries"] + 20
        generate(PROMPTS, url=server.url, reference=tiny, method="resample", out=tmp_path / "out", **OPTIONS)
        server_queries = server.get_usage()["queries"] - uninterrupted.summary["queries"]
    assert assert_resumed(tmp_path, uninterrupted)[0]["queries"] == server_queries


@pytest.mark.slow
def test_run_retries_or_resumes_after_the_server_is_killed(tiny, tmp_path):
    port, long_retry, short_retry = find_free_port(), tmp_path / "long_retry", tmp_path / "short_retry"
    directories = (long_retry, short_retry)
    url, serve_command = (
        f"http://127.0.0.1:{port}/v1",
        [*SMOOTHMARK, "serve", "--model", tiny, "--key", KEY, "--port", port],
    )
    for directory in directories:
        directory.mkdir()
    commands = [
        build_arguments(url, tiny, long_retry, "--method=resample"),
        build_arguments(url, tiny, short_retry, "--method=resample"),
    ]
    # The rate limit keeps both runs going until the server is killed.
    with start_server_process([*serve_command, "--rate-limit=10"], port):
        retrying_process, failing_process = start_process(commands[0]), start_process([*commands[1], "--patience=3"])
        wait_for_requests(long_retry, 3)
        wait_for_requests(short_retry, 3)
    with failing_process:
        assert failing_process.wait() == 1
        assert "cannot reach" in failing_process.stderr.read()
    with start_server_process(serve_command, port), retrying_process:
        assert retrying_process.wait() == 0
        assert run_cli(*commands[1]).returncode == 0
        uninterrupted = generate(PROMPTS, url=url, reference=tiny, method="resample", **OPTIONS)
    for directory in directories:
        assert_resumed(directory, uninterrupted)
