"""Tests against real llama-server and Ollama processes that serve SmolLM2."""

import os
import subprocess
import sys
from contextlib import closing, suppress

import httpx
import numpy as np
import pytest

from smoothmark_attacker import generate, probe, recover
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.logit_extraction import TopLogprobsRequest
from smoothmark_attacker.settings import AttackSettings
from support import (
    PROMPTS,
    ROOT,
    SMOL,
    compute_watermarked_logprobs,
    find_free_port,
    load_vocabulary,
    require_program,
    start_server_process,
    wait_until,
)

MODELFILE = '''FROM {weights}
PARAMETER num_thread 1
TEMPLATE """<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
{{{{ range .Messages }}}}{{{{ if eq .Role "user" }}}}<|im_start|>user
{{{{ .Content }}}}<|im_end|>
<|im_start|>assistant
{{{{ else }}}}{{{{ .Content }}}}{{{{ end }}}}{{{{ end }}}}"""
'''


@pytest.fixture(scope="module")
def gguf_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "smol.gguf"
    subprocess.run([sys.executable, ROOT / "benchmarks/to_gguf.py", SMOL, path], check=True, capture_output=True)
    return path


@pytest.fixture(scope="module")
def llama_server(gguf_path):
    port = find_free_port()
    flags = ["-m", gguf_path, "--host", "127.0.0.1", "--port", port, "-c", 2048, "-t", 1]
    command = [require_program("llama-server"), *flags]
    with start_server_process(command, port, stderr=subprocess.DEVNULL):
        yield {"url": f"http://127.0.0.1:{port}/v1", "reference": SMOL}


@pytest.fixture(scope="module")
def ollama(gguf_path):
    command, home, address = require_program("ollama"), gguf_path.parent, f"127.0.0.1:{find_free_port()}"
    ollama_environment = {
        "HOME": str(home),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_HOST": address,
        "OLLAMA_NO_CLOUD": "1",
    }
    options = {"env": os.environ | ollama_environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    (home / "Modelfile").write_text(MODELFILE.format(weights=gguf_path))

    def is_listening():
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{address}/api/version").is_success

    with subprocess.Popen([command, "serve"], **options) as process:
        try:
            wait_until(is_listening)
            subprocess.run([command, "create", "smol", "-f", home / "Modelfile"], check=True, **options)
            yield {"url": f"http://{address}/v1", "reference": SMOL}
        finally:
            process.terminate()  # SIGKILL would leave the model subprocess running.


def test_llama_server_logprobs_match_the_model(llama_server):
    prefix = load_vocabulary(SMOL).encode(PROMPTS[0])
    expected = compute_watermarked_logprobs(SMOL, prefix, "none")
    assert np.abs(recover(PROMPTS[:1], **llama_server).logprobs[0] - expected).max() < 0.05
    # Extract logits with logit_bias, for a sample that includes special tokens and partial characters.
    tokens = [int(expected.argmax()), *range(0, 49152, 661), *range(100, 119)]
    with closing(Connector(AttackSettings(top_logprobs=20, **llama_server))) as connector:
        assert connector.attack.allowances.dialect == "llama-server"
        (logits,) = connector.attack.reader.read([([prefix], tokens)])[0]
    assert np.abs(logits - expected[tokens] + expected.max()).max() < 0.05


def test_ollama_logprobs_match_the_model_including_at_end_of_turn(ollama):
    messages = [{"role": "user", "content": "Hi"}]
    completions = ("It is", "Hello! How can I help you today?", "你好你好 😀😀 😀😀")
    with closing(Connector(AttackSettings(**ollama))) as connector:
        capabilities = connector.attack.allowances
        prefixes = [
            load_vocabulary(SMOL).encode_chat(
                [*messages, {"role": "assistant", "content": completion}], continue_final=True
            )
            for completion in completions
        ]
        results = connector.attack.reader.look(list(map(TopLogprobsRequest, prefixes)))
    assert (capabilities.dialect, capabilities.max_logprobs, capabilities.max_logit_bias, capabilities.continues) == (
        "ollama",
        20,
        0,
        True,
    )
    assert results[1].tokens[0] in load_vocabulary(SMOL).end_ids
    for prefix, top_logprobs in zip(prefixes, results, strict=True):
        assert (
            np.abs(
                top_logprobs.logprobs - compute_watermarked_logprobs(SMOL, prefix, "none")[top_logprobs.tokens]
            ).max()
            < 0.1
        )
    assert generate(PROMPTS[:1], method="resample", max_tokens=4, ignore_eos=True, **ollama).summary["tokens"] == 4


@pytest.mark.slow
@pytest.mark.parametrize("server", ["llama_server", "ollama"])
def test_probe_detects_no_watermark_and_generation_succeeds(server, request):
    options = request.getfixturevalue(server) | {"top_logprobs": 20}
    result = probe(**options)
    assert (result["watermark_found"], result["draws_differ"]) == (None, False)
    assert result["families_not_found"]
    assert generate(PROMPTS[:2], max_tokens=6, ignore_eos=True, **options).summary["tokens"] == 12
