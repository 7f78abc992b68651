"""What each release stored still opens. Commits 462db92 and 3cb4cbb wrote data/release-1 and data/release-2.

Both used the model in data/release-1. Files over 12 kB in data/release-2 are compressed with xz. Its unfinished runs
were interrupted in their second batch, and each `.expected.json` is what the release produced on resuming.
"""

import json
import lzma
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

from smoothmark_attacker import generate, recover
from smoothmark_attacker.forgery import forge
from smoothmark_audit.api import audit, report
from smoothmark_audit.planning.output_directory import get_job_cache_directory
from smoothmark_server.detection import TextDetector
from smoothmark_shared.errors import InputError
from support import (
    PROMPTS,
    ROOT,
    build_tiny_study,
    compute_reference_logits,
    create_watermark,
    load_vocabulary,
    read_json_lines,
    start_server,
)

pytestmark = pytest.mark.quick

DATA = ROOT / "tests/data"
MODEL = "model"  # A relative name, since it is part of every replay-cache key.
OPTIONS = {"reference": MODEL, "max_tokens": 8, "batch_size": 2, "ignore_eos": True}
PUBLISHED_KEY_SERVER = {"watermark": "2gram", "key": 15485863}
TEXT_ONLY_SERVER = {"delta": 4, "logprobs_mode": "off", "max_logit_bias": 0}
# Name: (server settings, attack options).
UNFINISHED_RUNS = {
    "unigram": ({}, {}),
    "2gram": ({"watermark": "2gram"}, {}),
    "paper": ({}, {"method": "paper", "prefixes": 4}),
    "key-search": (PUBLISHED_KEY_SERVER, {"method": "key-search", "max_seeds": 0}),
    "forge-unigram": ({}, {"method": "forge"}),
    "forge-2gram": ({"watermark": "2gram"}, {"method": "forge"}),
    "confidence": ({}, {"method": "confidence"}),
    "steer": ({}, {"method": "steer"}),
    "ask": ({"allow_opt_out": True}, {"method": "ask"}),
    "text-only": (TEXT_ONLY_SERVER | {"watermark": "2gram"}, {"method": "text-only", "context_width": 1}),
    "text-only-unigram": (TEXT_ONLY_SERVER, {"method": "text-only", "context_width": 0}),
}
BOTH_RELEASES = pytest.mark.parametrize("release", [1, 2])


@pytest.fixture(autouse=True)
def key(release, tmp_path, monkeypatch):
    """Change the working directory to a copy of the release's files, and return its key."""
    directory = shutil.copytree(DATA / f"release-{release}", tmp_path / "stored")
    shutil.copytree(DATA / "release-1" / MODEL, directory / MODEL, dirs_exist_ok=True)
    for path in list(directory.rglob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    monkeypatch.chdir(directory)
    return read_document("key.json")["key"]


def read_document(path):
    return json.loads(Path(path).read_text())


def read_tree(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def set_run_url(directory, url):
    """Replace the stored URL, since the run's server had another port."""
    record = Path(directory, "run.json")
    record.write_text(json.dumps(read_document(record) | {"url": url}))
    return {"out": directory, "url": url}


@pytest.mark.parametrize(("release", "watermark"), [(1, "2gram"), (2, "unigram"), (2, "2gram"), (2, "keyed")])
def test_stored_key_file_detects_the_stored_texts(monkeypatch, watermark):
    monkeypatch.setenv("SMOOTHMARK_KEY_FILE", "key.json")
    texts = [row["text"] for row in read_json_lines(Path(f"marked-{watermark}/texts.jsonl"))]
    assert np.mean([verdict.z for verdict in TextDetector(MODEL, watermark).detect(texts)]) > 3


@pytest.mark.parametrize(
    ("release", "name"), [(1, "unigram"), (1, "2gram"), (1, "paper"), *((2, name) for name in UNFINISHED_RUNS)]
)
def test_unfinished_run_resumes_without_estimating_again(release, key, name):
    directory, (settings, options) = f"unfinished-{name}", UNFINISHED_RUNS[name]
    expected, finished_texts = (
        read_document(f"{directory}.expected.json"),
        read_json_lines(Path(directory, "texts.jsonl")),
    )
    run = forge if options.get("method") == "forge" else generate
    with start_server(MODEL, **{"key": key} | settings) as server:
        result = run(PROMPTS, **set_run_url(directory, server.url), **OPTIONS, **options)
    assert (result.summary["complete"], result.summary["notes"]) == (True, expected.get("notes", []))
    assert result.texts[:2] == finished_texts
    assert [len(text["token_ids"]) for text in result.texts] == [8] * 4
    # Since release 1, the attack on a context-dependent green list sends other queries, and so continues differently.
    if (release, name) != (1, "2gram"):
        assert [text["token_ids"] for text in result.texts] == expected["token_ids"]
    assert result.summary["queries"] - result.summary["phases"]["fingerprint"]["queries"] < 1.15 * expected["queries"]


@BOTH_RELEASES
def test_unfinished_recovery_resumes(key):
    with start_server(MODEL, "unigram", key) as server:
        result = recover(PROMPTS, reference=MODEL, **set_run_url("unfinished-recover", server.url))
    watermark, prefixes = create_watermark(MODEL, key=key), load_vocabulary(MODEL).encode_all(PROMPTS)
    expected = [
        watermark.mark([prompt_ids], compute_reference_logits(MODEL, prompt_ids)[-1:])[0].log_softmax(-1).numpy()
        for prompt_ids in prefixes
    ]
    assert np.abs(result.logprobs - expected).max() < 1e-3
    assert result.summary["queries"] - result.summary["phases"]["fingerprint"]["queries"] < 125


@BOTH_RELEASES
@pytest.mark.parametrize(
    ("directory", "method"),
    [("inference-unigram", "calibrated"), ("inference-unigram", "paper"), ("inference-paper", "paper")],
)
def test_saved_estimate_is_reused(key, directory, method):
    with start_server(MODEL, "unigram", key) as server:
        summary = generate(PROMPTS[:1], url=server.url, inference=directory, method=method, **OPTIONS).summary
    assert (summary["notes"], summary["tokens"]) == ([], 8)
    assert summary["phases"]["infer"]["queries"] < 20


@pytest.mark.parametrize("release", [2])
def test_recovered_key_is_reused():
    options = OPTIONS | {"method": "key-search", "max_seeds": 0, "inference": "inference-key"}
    with start_server(MODEL, **PUBLISHED_KEY_SERVER) as server:
        summary = generate(PROMPTS[:1], url=server.url, **options).summary
    assert (summary["notes"], summary["tokens"], summary["construction"]) == ([], 8, "key × sum")
    assert summary["phases"]["infer"]["queries"] < 20


@BOTH_RELEASES
def test_finished_run_is_returned_unchanged(key):
    expected = read_json_lines(Path("marked-2gram/texts.jsonl"))
    options = {"max_tokens": 120, "ignore_eos": True, "method": "watermarked", "reference": MODEL}
    with start_server(MODEL, "2gram", key) as server:
        assert generate(PROMPTS, **set_run_url("marked-2gram", server.url), **options).texts == expected


@pytest.mark.parametrize("release", [2])
def test_endpoint_audit_is_rendered_again_with_its_metrics_and_loses_no_file():
    before, stored = read_tree("audit-url"), read_document("audit-url/results.json")
    results = report("audit-url")
    assert [source.ppr for source in results.sources] == [source["ppr"] for source in stored["sources"]]
    after = read_tree("audit-url")
    assert all(content in (after.get(name), after.get("earlier" / name)) for name, content in before.items())
    page = Path("audit-url/report.html").read_text()
    assert "date not recorded" in page
    assert "logprobs_mode" not in page


@pytest.mark.parametrize("release", [2])
def test_new_audit_archives_the_results_and_moves_the_secret_out():
    before = read_tree("audit")
    audit(build_tiny_study(MODEL), out="audit")
    assert Path("audit/earlier/results.json").read_bytes() == before[Path("results.json")]
    assert not Path("audit/cells").exists()
    cells_directory = get_job_cache_directory(Path("audit"))
    assert (cells_directory / ".secret").read_bytes() == before[Path("cells/.secret")]
    assert stat.S_IMODE(cells_directory.stat().st_mode) == 0o700
    assert len(report("audit/earlier", out="redrawn").sources) == 2


@pytest.mark.parametrize("release", [2])
def test_edited_guard_policy_is_not_moved_or_replaced():
    Path("audit/guard.toml").write_text("min_reply_tokens = 3\n")
    before = read_tree("audit")
    with pytest.raises(InputError, match=r"guard\.toml"):
        report("audit")
    assert read_tree("audit") == before
