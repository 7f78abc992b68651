"""The `rewrite`, `translate` and `plain` edits, and a paraphraser behind a URL."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from smoothmark_attacker.edits import edit
from smoothmark_attacker.edits.changes import compute_intact_fraction
from smoothmark_attacker.edits.settings import API_KEY_VARIABLE
from smoothmark_shared.errors import InputError
from support import SMOL, read_json_lines

SENTENCE = "The council closed the old harbor in 1998 because the fish had moved north."
FAITHFUL = "The council shut the old port in 1998, since the fish had gone north."
CODE = "```sh\necho the harbor is closed for the winter\n```"
DOCUMENT = f"# News\n\n- {SENTENCE}\n\n{CODE}"


class ChatHandler(BaseHTTPRequestHandler):
    """A chat endpoint whose choices come from `server.create_choice`."""

    def do_GET(self):
        self.send_json({"data": [{"id": "first"}, {"id": "second"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self.send_json({"choices": [{"index": 0, **self.server.create_choice(body)}]})

    def send_json(self, document):
        self.server.authorizations.add(self.headers["authorization"])
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


def build_choice(content, finish_reason="stop"):
    return {"message": {"content": content}, "finish_reason": finish_reason}


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatHandler) as server:
        server.url, server.bodies, server.authorizations = f"http://127.0.0.1:{server.server_port}/v1", [], set()
        server.create_choice = lambda _: build_choice(FAITHFUL)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_rewrite_preserves_markup_and_resumes_without_completions(server, tmp_path):
    for _ in range(2):
        assert edit([DOCUMENT], "rewrite", paraphraser_url=server.url, out=tmp_path) == [
            DOCUMENT.replace(SENTENCE, FAITHFUL)
        ]
    assert [body["model"] for body in server.bodies] == ["first"] * 2  # One round of two samples, in the first run.
    (row,) = read_json_lines(tmp_path / "texts.jsonl")
    assert row["entailed_fraction"] == row["meaning_kept"] == 1


@pytest.mark.parametrize(
    "unfaithful", [FAITHFUL.replace("shut", "never shut"), FAITHFUL.replace("1998", "1989"), f"**{FAITHFUL}**", ""]
)
def test_unfaithful_paraphrase_is_rejected_with_a_warning(server, capsys, unfaithful):
    server.create_choice = lambda _: build_choice(unfaithful)
    assert edit([SENTENCE], "rewrite", paraphraser_url=server.url) == [SENTENCE]
    assert "1 of 1 texts have over 25% of their 5-grams intact" in capsys.readouterr().err


def test_another_language_is_not_rewritten_into_english(server, capsys):
    spanish = "El ayuntamiento cerró el viejo puerto en 1998 porque los peces se fueron al norte."
    assert edit([spanish], "rewrite", paraphraser_url=server.url) == [spanish]
    assert "may still be flagged" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["rewrite", "paraphrase", "translate"])
def test_paraphraser_receives_only_its_own_api_key(server, monkeypatch, name):
    monkeypatch.setenv("OPENAI_API_KEY", "audited")
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    assert edit([SENTENCE], name, paraphraser_url=server.url, paraphraser="second") == [FAITHFUL]
    assert server.authorizations == {None} and server.bodies[0]["model"] == "second"
    monkeypatch.setenv(API_KEY_VARIABLE, "own")
    edit([SENTENCE], name, paraphraser_url=server.url)
    assert server.authorizations == {None, "Bearer own"}


def test_invalid_url_error_names_the_flag():
    with pytest.raises(InputError, match="--paraphraser-url must look like"):
        edit([SENTENCE], "rewrite", paraphraser_url="no scheme")


def test_reasoning_is_given_more_tokens_and_is_removed(server):
    server.create_choice = lambda body: (
        build_choice(f"<think>Hm.</think> {FAITHFUL}")
        if body["max_tokens"] > 999
        else build_choice("<think>", "length")
    )
    assert edit([SENTENCE], "paraphrase", paraphraser_url=server.url) == [FAITHFUL]


def test_translate_is_a_round_trip_that_skips_code_and_other_languages(server, capsys):
    server.create_choice = lambda _: build_choice("Übersetzung" if len(server.bodies) == 1 else FAITHFUL)
    spanish = "El ayuntamiento cerró el viejo puerto porque los peces se fueron."
    texts = edit([f"{SENTENCE}\n{CODE}", spanish], "translate", paraphraser_url=server.url, pivot_language="German")
    assert texts == [f"{FAITHFUL}\n{CODE}", spanish]
    outbound, inbound = (body["messages"][-1]["content"] for body in server.bodies)
    assert "German" in outbound and outbound.endswith(SENTENCE) and inbound.endswith("Übersetzung")
    assert "not English prose, so `translate` leaves them unchanged. Text numbers: 2." in capsys.readouterr().err


def test_plain_removes_markup_and_preserves_content():
    markdown = (
        "# A *title*\n\n- **2 * 3** is `six`\n- [link](/x)\n\n3. a_b <c>\n\n| d | e |\n|-|-|\n| f | g |\n\n" + CODE
    )
    expected = "A title\n\n2 * 3 is six\nlink\n\n3. a_b <c>\n\nd\te\nf\tg\n\necho the harbor is closed for the winter"
    assert edit([markdown, SENTENCE, ""], "plain") == [expected, SENTENCE, ""]
    assert edit([markdown], "plain", rate=0) == [markdown]


@pytest.mark.slow
def test_local_model_breaks_the_ngrams():
    (rewritten,) = edit([DOCUMENT], "rewrite", paraphraser=SMOL)
    assert rewritten.startswith("# News\n\n- ") and rewritten.endswith(f".\n\n{CODE}") and "1998" in rewritten
    assert compute_intact_fraction(SENTENCE, rewritten, 4) < 0.35
