"""Requests with conversations, and requests without a reference model."""

from contextlib import closing

import pytest

from smoothmark_attacker.client.chat_template import Conversation
from smoothmark_attacker.client.endpoint import CompletionRequest
from smoothmark_attacker.connector import Connector
from smoothmark_attacker.edits import edit
from smoothmark_attacker.settings import AttackSettings
from smoothmark_shared.errors import InputError
from support import compute_watermarked_logprobs, load_vocabulary, start_proxy, start_server

TURNS = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "And now?"), ("assistant", "It is")]


@pytest.fixture(scope="module")
def server(tiny):
    with start_server(tiny) as server:
        yield server


@pytest.fixture
def exchanges():
    return []


@pytest.fixture
def connector(server, tiny, tmp_path, exchanges):
    """A connector whose reference cannot be loaded. Each (path, body, response) is appended to `exchanges`."""

    def record_exchange(path, body, forward):
        status, response, headers = forward(body)
        exchanges.append((path, body, response))
        return status, response, headers

    with start_proxy(server.url, record_exchange) as url:
        settings = AttackSettings(url=url, reference=str(tmp_path))
        with closing(Connector(settings, tokenizer=load_vocabulary(tiny))) as connector:
            yield connector


@pytest.mark.parametrize("turn_count", [4, 5])
def test_conversation_is_sent_with_its_system_prompt_and_history(connector, exchanges, tiny, turn_count):
    messages = [{"role": role, "content": content} for role, content in TURNS[:turn_count]]
    outputs = connector.endpoint.request_completions(CompletionRequest([Conversation(messages)] * 2, logprobs=5))
    path, body, _ = exchanges[-1]
    assert path.endswith("chat/completions") and body["messages"] == messages
    prompt_ids = load_vocabulary(tiny).encode_chat(messages, continue_final=turn_count == 5)
    assert [output.prompt_tokens for output in outputs] == [len(prompt_ids)] * 2
    logprobs, expected = outputs[0].positions[0].logprobs, compute_watermarked_logprobs(tiny, prompt_ids)
    assert len(logprobs) >= 5 and list(logprobs.values()) == pytest.approx(expected[list(logprobs)], abs=1e-3)


def test_logits_are_extracted_without_loading_the_reference(connector, tiny):
    prefix = connector.attack.build_prompt_ids([5, 6])
    assert connector.attack.whole([prefix])[0] == pytest.approx(compute_watermarked_logprobs(tiny, prefix), abs=1e-3)
    with pytest.raises(InputError, match="cannot load model"):
        connector.attack.reference.logprobs([prefix])


def test_paraphrase_edit_uses_the_provided_endpoint(connector, exchanges, monkeypatch):
    # The default one-shot example exceeds the tiny model's context length.
    monkeypatch.setattr("smoothmark_attacker.edits.paraphrase.EXAMPLE", ("Hi", "Hello"))
    text = "The harbor was closed on Monday."
    (paraphrase,) = edit([text], "paraphrase", completion_endpoint=connector.endpoint)
    _, body, response = exchanges[-1]
    assert body["messages"][-1]["content"].endswith(text) and (body["temperature"], body["top_p"]) == (0.7, 0.9)
    assert paraphrase == (response["choices"][0]["message"]["content"].strip() or text)
