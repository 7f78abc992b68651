"""The manual's example configurations, from serving to a verdict and an audit."""

import json
import re

import pytest

from smoothmark_audit.api import audit
from smoothmark_server.detection import TextDetector
from smoothmark_server.serve import build_engine, serve_engine
from smoothmark_server.settings import ServerSettings
from support import ROOT, ServerHandle

EXAMPLE_CONFIGS = dict(re.findall(r"^\| \w+ \| `(\w+)` \| `(\{.*\})` \|", (ROOT / "docs/schemes.md").read_text(), re.M))

SMALL_AUDIT = {
    "texts": 8,
    "max_tokens": 160,
    "false_positive_rate": 0.01,  # Retokenizing a random model's text loses many n-grams.
    "sources": ["watermarked"],
    "edits": [],
    "threshold_texts": 0,
    "kl_positions": 8,
}


@pytest.mark.parametrize("name", ["transformers", "vllm", "sglang", "kgw"])
def test_example_config_is_served_detected_and_audited(tiny, tmp_path, capfd, name):
    (config := tmp_path / "watermark.json").write_text(EXAMPLE_CONFIGS[name])
    watermark_settings = {"watermark": name, "watermark_config": str(config)}
    settings = ServerSettings(model=tiny, **watermark_settings)
    with serve_engine(engine := build_engine(settings)) as url:
        options = {"ignore_eos": True, "logprobs": 0, "return_tokens_as_token_ids": True}
        response = ServerHandle(url, engine).post(prompt="The", max_tokens=200, seed=1, **options).json()
        target = {"url": url, "tokenizer": tiny} if name in ("vllm", "sglang") else {"model": tiny}
        results = audit(reference=tiny, out=tmp_path / "out", **target, **watermark_settings, **SMALL_AUDIT)
    ids = [int(token.removeprefix("token_id:")) for token in response["choices"][0]["logprobs"]["tokens"]]
    (texts := tmp_path / "texts.jsonl").write_text(json.dumps({"token_ids": ids}))
    assert TextDetector(tiny, **watermark_settings).detect(texts)[0].watermarked
    assert TextDetector().detect(texts)[0].watermarked, "the server must record its watermark"
    assert results.get_answer("detection").outcome == "found", results.get_answer("detection")
    file_contents = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    all_output = b"".join(file_contents) + "".join(capfd.readouterr()).encode()
    assert not re.search(f"{settings.provided_key}|{settings.provided_key:x}".encode(), all_output)
