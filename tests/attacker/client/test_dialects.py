"""Proxies that emulate other servers in front of ours.

Each one's requests and responses follow that server's source.
"""

from contextlib import closing, contextmanager

import numpy as np
import pytest
from tokenizers import SentencePieceBPETokenizer
from transformers import PreTrainedTokenizerFast

from smoothmark_attacker import generate, probe, recover
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.logit_extraction import TopLogprobsRequest
from smoothmark_attacker.settings import AttackSettings
from smoothmark_shared.models.vocabulary import format_token_bytes
from support import (
    HUMAN_TEXT,
    PROMPTS,
    compute_watermarked_logprobs,
    create_tiny_checkpoint,
    load_vocabulary,
    start_proxy,
    start_server,
)

pytestmark = pytest.mark.quick

TOKEN_ID_FIELDS = {"return_tokens_as_token_ids": True}
OPENAI_FIELDS = {
    "model",
    "messages",
    "prompt",
    "seed",
    "logit_bias",
    "logprobs",
    "top_logprobs",
    "temperature",
    "top_p",
}


class FakeServer:
    def __init__(self, name):
        self.name, self.token_bytes, self.errors = name, load_vocabulary(name).token_bytes, []

    def __call__(self, path, body, forward):
        if body is None:
            return 200, {"data": [{"id": self.name, "owned_by": self.get_owner()}]}, {}
        status, response, headers = self.handle_request(path, body, forward)
        if status != 200:
            self.errors.append(str(response))
        return status, response, headers

    def get_owner(self):
        return type(self).__name__.removeprefix("Fake").lower()

    def forward_with_token_strings(self, body, forward):
        """Forward `body`, and convert each token in the response to this server's token string."""
        status, response, headers = forward(body | TOKEN_ID_FIELDS)

        def convert_token(name):
            return self.format_token(int(name.removeprefix("token_id:")))

        for choice in response.get("choices", ()):
            logprobs = choice["logprobs"] or {}
            if "tokens" in logprobs:
                if self.returns_sampled_ids:
                    choice["token_ids"] = [int(name.removeprefix("token_id:")) for name in logprobs["tokens"]]
                logprobs["tokens"] = list(map(convert_token, logprobs["tokens"]))
                top_logprobs = logprobs["top_logprobs"]
                logprobs["top_logprobs"] = [
                    {convert_token(name): value for name, value in top_entries.items()} for top_entries in top_logprobs
                ]
            for position in logprobs.get("content", ()):
                for entry in (position, *position["top_logprobs"]):
                    entry |= {
                        "token": convert_token(entry["token"]),
                        "bytes": entry["bytes"] if self.returns_bytes else None,
                    }
        return status, response, headers

    returns_sampled_ids = returns_bytes = False


def build_error(message, status=400):
    return status, {"error": {"message": message}}, {}


class FakeVllm(FakeServer):
    def handle_request(self, path, body, forward):
        assert "seed" not in body, "a seeded prompt that is split between batches kills the CPU build's engine"
        assert len(body.get("logit_bias", ())) <= 1024
        assert [body[name] for name in ("top_k", "min_p", "repetition_penalty")] == [-1, 0, 1]
        token_ids = body.pop("logprob_token_ids", None)
        if body.get("logprobs", 0) > 20 or len(token_ids or ()) > 128:
            return build_error("greater than max allowed")
        status, response, headers = forward(body | ({"logprobs": len(self.token_bytes)} if token_ids else {}))
        for logprobs in filter(None, (choice["logprobs"] for choice in response.get("choices", ()))):
            for index, (token, top_entries) in enumerate(
                zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True)
            ):
                names = [
                    token,
                    *(top_entries if token_ids is None else (f"token_id:{token_id}" for token_id in token_ids)),
                ]
                logprobs["top_logprobs"][index] = {name: top_entries[name] for name in names}
        return status, response, headers


class FakeOlderVllm(FakeVllm):
    def get_owner(self):
        return "vllm"

    def handle_request(self, path, body, forward):
        body.pop("logprob_token_ids", None)
        return super().handle_request(path, body, forward)


class FakeSglang(FakeServer):
    returns_sampled_ids = True

    def handle_request(self, path, body, forward):
        assert body.pop("return_token_ids")
        prompts = [tuple(prompt) for prompt in body["prompt"] if isinstance(prompt, list)]
        assert len(set(prompts)) == len(prompts), "two copies under one seed are sampled identically"
        return self.forward_with_token_strings(body, forward)

    def format_token(self, token):
        decoded = PreTrainedTokenizerFast.decode(load_vocabulary(self.name)._tokenizer, [token])
        return self.token_bytes[token].decode("latin-1") if "\ufffd" in decoded else decoded


class FakeOpenAI(FakeServer):
    returns_bytes = True

    def get_owner(self):
        return "system"

    def handle_request(self, path, body, forward):
        if "chat" not in path:
            return build_error("This is a chat model", 404)
        max_tokens = body.pop("max_completion_tokens", None)
        if unknown := body.keys() - OPENAI_FIELDS:
            return build_error(f"Unsupported parameter: {unknown}")
        return self.forward_with_token_strings(body | {"max_tokens": max_tokens}, forward)

    def format_token(self, token):
        return format_token_bytes(self.token_bytes[token]).removeprefix("bytes:")


class FakeTgi(FakeServer):
    def get_owner(self):
        return self.name

    def handle_request(self, path, body, forward):
        assert "presence_penalty" not in body, "it becomes a repetition penalty of 2"
        if body.get("top_p", 0.5) >= 1 or "logit_bias" in body or not isinstance(body.get("prompt", ""), str):
            return 422, {"error": "Unsupported parameter", "error_type": "validation"}, {}
        if body.get("top_logprobs", 0) > 5:
            return 422, {"error": "`top_n_tokens` must be >= 0 and <= 5", "error_type": "validation"}, {}
        if body.get("messages", [{}])[-1].get("role") == "assistant":
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        return self.forward_with_token_strings(body if "chat" in path else body | {"logprobs": None}, forward)

    def format_token(self, token):
        return self.token_bytes[token].decode(errors="replace")


class FakeUnknownServer(FakeServer):
    """Rejects non-OpenAI fields, silently truncates the top K, and decodes all partial characters identically."""

    def handle_request(self, path, body, forward):
        if "return_tokens_as_token_ids" in body:
            return build_error("Unrecognized request argument supplied")
        return self.forward_with_token_strings(
            body | ({"logprobs": min(body["logprobs"], 5)} if "logprobs" in body else {}), forward
        )

    format_token = FakeTgi.format_token


@pytest.fixture(scope="module")
def sentencepiece_model(tmp_path_factory):
    """A checkpoint with a SentencePiece tokenizer, in which "▁the" and "the" decode to the same string."""
    directory = create_tiny_checkpoint("llama", tmp_path_factory.mktemp("pieces"))
    tokenizer = SentencePieceBPETokenizer()
    tokenizer.train_from_iterator([HUMAN_TEXT[:20_000] + "$ï你好0123456789"], 400, 1, ["<unk>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, eos_token="<unk>").save_pretrained(directory)
    return directory


@contextmanager
def start_fake_server(server_class, name, watermark="unigram", **policy):
    fake_server = server_class(name)
    with (
        start_server(name, watermark, **{"max_logprobs": -1} | policy) as server,
        start_proxy(server.url, fake_server) as url,
    ):
        yield {"url": url, "reference": name}, fake_server


@pytest.mark.parametrize(
    ("server_class", "policy", "max_queries"),
    [
        (FakeVllm, {"logprobs_mode": "unbiased"}, 5),
        (FakeOlderVllm, {"max_logit_bias": 2000}, 22),
        (FakeSglang, {}, 175),  # A third of the tokens are partial characters, which cost one query each.
        (FakeUnknownServer, {}, 175),
    ],
)
def test_every_logprob_is_recovered(tiny, server_class, policy, max_queries):
    with start_fake_server(server_class, tiny, **policy) as (options, _):
        result = recover(PROMPTS[:1], **options)
    assert (
        np.abs(result.logprobs[0] - compute_watermarked_logprobs(tiny, load_vocabulary(tiny).encode(PROMPTS[0]))).max()
        < 1e-3
    )
    assert result.summary["phases"]["recover"]["queries"] <= max_queries


def test_different_sample_is_not_reported_as_key_change(tiny):
    with start_fake_server(FakeOlderVllm, tiny) as (options, _):
        check_queries = [recover(PROMPTS[:1], **options).summary["phases"]["check"]["queries"] for _ in range(12)]
    assert check_queries == [1] * 12


def test_ambiguous_sentencepiece_strings_are_resolved_on_sglang(sentencepiece_model):
    prefix = load_vocabulary(sentencepiece_model).encode(PROMPTS[0])
    expected = compute_watermarked_logprobs(sentencepiece_model, prefix)
    with (
        start_fake_server(FakeSglang, sentencepiece_model) as (options, _),
        closing(Connector(AttackSettings(**options))) as connector,
    ):
        (top_logprobs,) = connector.attack.reader.look([TopLogprobsRequest(prefix)], 39)
        assert np.abs(connector.attack.whole([prefix])[0] - expected).max() < 1e-3
    assert top_logprobs.tokens.tolist() == np.argsort(-expected)[:39].tolist()
    assert np.abs(top_logprobs.logprobs - expected[top_logprobs.tokens]).max() < 1e-3


@pytest.mark.parametrize(
    ("server_class", "dialect", "api", "continues"),
    [
        (FakeVllm, "vllm", "completions", True),
        (FakeSglang, "sglang", "completions", True),
        (FakeOpenAI, "openai", "chat", False),
        (FakeTgi, "tgi", "chat", True),
        (FakeUnknownServer, "other", "completions", True),
    ],
)
def test_dialect_is_detected_and_logprobs_have_correct_token_ids(tiny, server_class, dialect, api, continues):
    with (
        start_fake_server(server_class, tiny, max_logprobs=20) as (options, fake_server),
        closing(Connector(AttackSettings(**options))) as connector,
    ):
        attack = connector.attack
        prefixes = [
            attack.retokenize(attack.build_prompt_ids(load_vocabulary(tiny).encode(prompt))) for prompt in PROMPTS
        ]
        outputs = attack.endpoint.request_completions(CompletionRequest(prefixes, logprobs=attack.allowances.top_k))
        generated = generate(PROMPTS[:1], method="watermarked", max_tokens=8, **options)
    assert (attack.allowances.dialect, attack.allowances.continues) == (dialect, continues)
    assert attack.uses_chat == (api == "chat")
    for prefix, output in zip(prefixes, outputs, strict=True):
        logprobs = output.positions[0].logprobs
        assert list(logprobs.values()) == pytest.approx(
            compute_watermarked_logprobs(tiny, prefix)[list(logprobs)], abs=1e-3
        )
    assert sum(len(output.positions[0].logprobs) for output in outputs) >= 8
    assert generated.summary["tokens"]
    assert not [message for message in fake_server.errors if "Unsupported" in message]


def test_dialect_setting_overrides_detection(tiny):
    class Gateway(FakeTgi):
        def get_owner(self):
            return "someone"

    with start_fake_server(Gateway, tiny) as (options, fake_server):
        assert generate(
            PROMPTS[:1], method="watermarked", max_tokens=4, dialect="tgi", api="completions", **options
        ).texts
    assert not fake_server.errors


def test_probe_detects_no_watermark_on_unwatermarked_vllm(tiny):
    with start_fake_server(FakeVllm, tiny, "none", logprobs_mode="raw", allow_opt_out=True) as (options, _):
        result = probe(**options)
    assert (result["draws_differ"], result["watermark_found"], result["chosen_logprobs"]) == (False, None, 128)
    assert result["families_not_found"]
    assert result["opt_outs"]["field"] is None
