"""Real servers, real processes and small checkpoints for the tests."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from pydoc_data.topics import topics
from weakref import WeakSet

import httpx
import numpy as np
import psutil
import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from smoothmark_audit import models
from smoothmark_audit.planning.scenario_plan import ScenarioPlan
from smoothmark_audit.scenario import Scenario
from smoothmark_server.engine.engine import Engine
from smoothmark_server.serve import serve_engine
from smoothmark_server.settings import ServerSettings
from smoothmark_server.watermarks import WatermarkParams, make_watermark
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.sampling import create_rng

ROOT = Path(__file__).parent.parent
TARGET, REFERENCE, SMOL = "openai-community/gpt2", "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = 15485863
SMOOTHMARK = [sys.executable, "-m", "smoothmark"]
HUMAN_TEXT = " ".join(" ".join(topics.values()).split())
PROMPTS = ["The weather in the hills was", "She opened the letter and", "Prices rose last year because", "A good map"]
TINY_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
GQA_OPTIONS = {"num_key_value_heads": 2, "intermediate_size": 48}
FAMILIES = {
    "gpt2": {},
    "llama": GQA_OPTIONS,
    "mistral": GQA_OPTIONS | {"sliding_window": 6},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "tie_word_embeddings": False},
    "gemma2": GQA_OPTIONS | {"head_dim": 8},
    "bloom": {},
}
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n{% endif %}"
)
load_vocabulary = models.load_vocabulary


def create_tiny_checkpoint(family, directory):
    """Save a random checkpoint. OPT's `vocab_size` exceeds its tokenizer's size, as in the real checkpoints."""
    bpe_tokenizer = ByteLevelBPETokenizer()
    bpe_tokenizer.train_from_iterator([HUMAN_TEXT[:20_000]], 400, special_tokens=["<|end|>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe_tokenizer._tokenizer, eos_token="<|end|>")
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(directory)
    special_token_ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    init_options = {"init_std" if family == "opt" else "initializer_range": 0.15}
    size = 408 if family == "opt" else 400
    config = AutoConfig.for_model(
        family, vocab_size=size, **TINY_CONFIG, **FAMILIES[family], **special_token_ids, **init_options
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return str(directory)


@lru_cache(2)
def _load_transformers_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@cache
def load_runner(name):
    return ModelRunner.from_pretrained(name, "cpu", cache_bytes=256 << 20)


def compute_reference_logits(name, ids):
    """Return the logits of the unmodified transformers model, [position, vocab_size]."""
    with torch.no_grad():
        return _load_transformers_model(name)(torch.tensor([list(ids)])).logits[0]


def create_watermark(name, scheme="unigram", key=KEY, gamma=0.5, delta=2.0):
    return make_watermark(scheme, WatermarkParams(load_vocabulary(name).size, key, gamma, delta))


def compute_watermarked_logprobs(name, ids, scheme="unigram", bias=None):
    logits = create_watermark(name, scheme).mark([ids], compute_reference_logits(name, ids)[-1:])[0].double()
    for token, value in (bias or {}).items():
        logits[int(token)] += value
    return logits.log_softmax(-1).numpy()


@dataclass
class ServerHandle:
    url: str
    engine: Engine

    @property
    def root(self):
        return self.url.removesuffix("/v1")

    def get_usage(self, **headers):
        return httpx.get(f"{self.url}/usage", headers=headers).json()

    def post(self, path="completions", headers=None, **body):
        return httpx.post(f"{self.url}/{path}", json=body, headers=headers, timeout=60)


@contextmanager
def start_server(name, watermark="unigram", key=KEY, gamma=0.5, delta=2.0, **settings):
    scheme = create_watermark(name, watermark, key, gamma, delta)
    engine = Engine(load_runner(name), load_vocabulary(name), scheme, ServerSettings(model=name, **settings))
    with serve_engine(engine) as url:
        yield ServerHandle(url, engine)


def create_small_scenario(**values):
    sizes = {"texts": 4, "max_tokens": 32, "kl_positions": 32, "threshold_texts": 0, "cache_mb": 512}
    scenario = Scenario(**{"target": TARGET, "reference": REFERENCE, **sizes, **values})
    key = int(create_rng(scenario.seed, 9).integers(2**62)) | 1
    return scenario if scenario.has_key else scenario.model_copy(update={"key": key})


def run_scored_job(source, **values):
    """Run the first job of `source`, and return its record with the mean excess z and the mean KL."""
    plan = ScenarioPlan(create_small_scenario(sources=(source,), **values), secret=0, show_samples=True)
    record = plan.batches[source][0].job.run().model_dump()
    means = {name: np.mean([text[name] for text in record["texts"]]) for name in ("excess_z",) if record["texts"]}
    return record | means | {"kl": np.mean(record["kl"]) if record.get("kl") else None}


def build_tiny_study(model, **values):
    """Settings for `audit` that take a second or two with the tiny checkpoint."""
    sizes = {"texts": 6, "max_tokens": 64, "threshold_texts": 0, "kl_positions": 8, "recover": "none", "cache_mb": 16}
    disabled_features = {"edits": [], "opt_outs": False, "repeated_requests": 0, "sources": ["watermarked"]}
    return {"target": model, "reference": model, **sizes, **disabled_features, **values}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_healthy(port):
    """The URL has no TLS, and `verify=False` skips loading the CA bundle at each poll."""
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", verify=False).is_success
    return False


@contextmanager
def start_server_process(command, port, startup_timeout=90, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_healthy(port), startup_timeout)
            assert process.poll() is None
            yield process
        finally:
            kill_process_tree(process)


def kill_process_tree(process):
    descendants = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    for tree_process in (*descendants, process):
        with suppress(psutil.NoSuchProcess):
            tree_process.kill()


def run_cli(*arguments, **options):
    return subprocess.run([*SMOOTHMARK, *map(str, arguments)], capture_output=True, text=True, **options)


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def require_program(name):
    if path := shutil.which(name):
        return path
    assert not os.environ.get("CI"), f"{name} is not installed"
    pytest.skip(f"{name} is not installed")


class JoiningHTTPServer(ThreadingHTTPServer):
    """`server_close` waits for every request handler, so that none outlives the resources that it uses."""

    daemon_threads = False

    def __init__(self, *arguments):
        self.connections = WeakSet()
        super().__init__(*arguments)

    def process_request(self, request, client_address):
        self.connections.add(request)
        super().process_request(request, client_address)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # A client may disconnect at any time.
            super().handle_error(request, client_address)

    def server_close(self):
        for connection in list(self.connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # This wakes a handler that is idle on a keep-alive connection.
        super().server_close()


@contextmanager
def start_proxy(upstream, handle):
    """Start a loopback proxy for `upstream`. `handle(path, body, forward)` returns (status, document, headers)."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle_request(self):
            content_length = int(self.headers.get("content-length", 0))
            raw = self.rfile.read(content_length)
            if len(raw) < content_length:
                raise ConnectionResetError

            def forward(body):
                response = client.request(self.command, upstream.removesuffix("/v1") + self.path, json=body)
                return response.status_code, response.json(), {}

            status, document, headers = handle(self.path, json.loads(raw) if raw else None, forward)
            content = json.dumps(document).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"content-length": len(content), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = handle_request

        def log_message(self, *_):
            pass

    with httpx.Client(timeout=60) as client, JoiningHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()
