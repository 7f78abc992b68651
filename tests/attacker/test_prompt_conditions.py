"""System prompts, histories and temperatures, from the settings and from prompt rows."""

import json

import pytest

from smoothmark_attacker import generate
from smoothmark_attacker.client.reasoning import count_reasoning_tokens
from smoothmark_attacker.errors import MissingReference
from smoothmark_attacker.forgery import forge
from smoothmark_attacker.prompts import parse_conditions
from smoothmark_shared.errors import InputError
from smoothmark_shared.text_files import TextRow
from support import PROMPTS, SMOL, compute_reference_logits, load_vocabulary, start_proxy, start_server

SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "And now?"}
HISTORY = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ROWS = [
    {"prompt": "A map"},
    {"prompt": "A key", "system": "Be rude.", "temperature": 0.3},
    {"messages": [*HISTORY, QUESTION, {"role": "assistant", "content": "A logged reply"}], "temperature": 1.5},
]
EXPECTED_REQUESTS = [
    ([SYSTEM, {"role": "user", "content": "A map"}], 0.7),
    ([{"role": "system", "content": "Be rude."}, {"role": "user", "content": "A key"}], 0.3),
    ([SYSTEM, *HISTORY, QUESTION], 1.5),
]


@pytest.fixture(scope="module")
def chat_url(tiny):
    with start_server(tiny, "gumbel", chat_only=True) as server:
        yield server.url


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return path


@pytest.mark.parametrize("method", ["watermarked", "resample", "text-only"])
def test_requests_have_each_rows_messages(tiny, chat_url, prompts, method, capsys):
    bodies = []

    def record_body(path, body, forward):
        bodies.append(body or {})
        return forward(body)

    options = {"system": SYSTEM["content"], "temperature": 0.7, "max_tokens": 3, "ignore_eos": True}
    with start_proxy(chat_url, record_body) as url:
        texts = generate(prompts, url=url, reference=tiny, method=method, **options).texts
    for text, (messages, temperature) in zip(texts, EXPECTED_REQUESTS, strict=True):
        assert text["prompt_ids"] == load_vocabulary(tiny).encode_chat(messages)
        temperatures = {body["temperature"] for body in bodies if body.get("messages", [])[: len(messages)] == messages}
        assert temperatures == {1 if method == "resample" else temperature}  # `resample` applies it on the client.
    notes = " ".join(capsys.readouterr().err.split())
    assert all(note in notes for note in ("replaces --system", "replaces --temperature", "is not sent"))


@pytest.mark.parametrize("method", ["reference", "resample"])
def test_client_side_sampling_is_greedy_at_temperature_zero(tiny, chat_url, method):
    (text,) = generate(
        [{"prompt": "A map", "temperature": 0}], url=chat_url, reference=tiny, method=method, max_tokens=1
    ).texts
    assert text["token_ids"] == [compute_reference_logits(tiny, text["prompt_ids"])[-1].argmax()]


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"temperature": "warm"}, "'temperature' must be a number"),
        ({"temperature": "nan"}, "'temperature' must be a number"),
        ({"system": 3}, "'system' is not text"),
        ({"messages": "Hi"}, "not a list of messages"),
        ({"messages": [{"role": "tool", "content": ""}, QUESTION]}, "message 1: expected a 'role'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'content' is not text"),
        ({"messages": [SYSTEM, QUESTION], "system": "Be rude."}, "'system' differs"),
        ({"messages": HISTORY[:1]}, "the prompt differs"),
    ],
)
def test_invalid_condition_names_its_row(columns, cause):
    with pytest.raises(InputError, match=f"line 7.*{cause}"):
        parse_conditions(TextRow(QUESTION["content"], "line 7", columns=columns))


def test_table_cells_are_parsed():
    columns = {"Temperature": "0,7", "system": " ", "KIND": "code ", "messages": json.dumps([*HISTORY, QUESTION])}
    conditions = parse_conditions(TextRow(QUESTION["content"], "", columns=columns))
    assert (conditions.temperature, conditions.system, conditions.kind) == (0.7, None, "code")
    assert conditions.history == HISTORY


@pytest.mark.parametrize(
    ("prompt", "reply", "answer"),
    [
        ("Q", "No tags", "No tags"),
        ("Q", "<think>a</think>\nYes", "Yes"),
        ("Q<think>\n", "a</think>Yes", "Yes"),
        ("Q", "<think>a", None),
    ],
)
def test_answer_starts_after_the_reasoning(tiny, prompt, reply, answer):
    vocabulary = load_vocabulary(tiny)
    count = count_reasoning_tokens(vocabulary, vocabulary.encode(prompt), token_ids := vocabulary.encode(reply))
    assert (None if count is None else vocabulary.decode(token_ids[count:])) == answer


@pytest.mark.parametrize("has_parser", [True, False])
def test_text_of_a_reasoning_model_is_its_answer(tiny, chat_url, has_parser):
    def add_reasoning(path, body, forward):
        if body and body.get("logprobs"):
            return 400, {"error": {"message": "logprobs are disabled"}}, {}
        status, response, headers = forward(body and body | {"max_tokens": 1})
        for choice in response.get("choices", ()):
            answer = "the end" if body["max_tokens"] > 50 else None
            tagged_message = {"content": "<think>Hmm" + (f"</think>{answer}" if answer else "")}
            choice["message"] = {"reasoning": "Hmm", "content": answer} if has_parser else tagged_message
            choice["finish_reason"] = "stop" if answer else "length"
        return status, response, headers

    with start_proxy(chat_url, add_reasoning) as url:
        options = {"url": url, "reference": tiny, "method": "watermarked", "max_tokens": 20}
        assert generate(["A map"], **options).texts[0]["text"] == "the end"
        assert "--reasoning-tokens" in generate(["A map"], reasoning_tokens=0, **options).summary["notes"][0]


def test_methods_without_a_matching_reference(tiny, chat_url):
    options = {"url": chat_url, "tokenizer": tiny, "max_tokens": 4, "ignore_eos": True}
    assert generate(PROMPTS[:1], reference=None, method="watermarked", **options).texts[0]["text"]
    for reference in (None, SMOL):
        with pytest.raises(MissingReference, match="--reference with the tokenizer of"):
            generate(PROMPTS[:1], reference=reference, **options)
    with pytest.raises(MissingReference, match="any tokenizer"):
        forge(PROMPTS[:1], reference=None, **options)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["reference", "paraphrase", "piggyback", "forge"])
def test_methods_that_accept_another_tokenizer(tiny, tmp_path, method):
    options = {"tokenizer": SMOL, "reference": tiny, "method": method, "max_tokens": 4, "ignore_eos": True}
    with start_server(SMOL) as server:
        (text,) = generate(PROMPTS[:1], url=server.url, out=tmp_path, **options).texts
    assert text["text"] and text["text"] == load_vocabulary(SMOL).decode(text["token_ids"])
