"""Normalization reverses obfuscation and typesetting, preserves natural text, and tracks character offsets."""

import re
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.normalizers import Prepend

from documents import get_human_text
from smoothmark_attacker.edits import edit
from smoothmark_server.detection.parsing import tokens
from smoothmark_server.detection.parsing.normalization import build_text_variants
from smoothmark_shared.models.vocabulary import Vocabulary
from support import TARGET, load_vocabulary

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("text", "expected_text", "expected_counts"),
    [
        ("a wa\u200b\u200dter\u00admark", "a watermark", {"invisible characters": 2}),
        ("Іt is а соре of Τοm", "It is a cope of Tom", {"look-alike letters": 8}),
        ("cafe\u0301 \u1112\u1161\u11ab", "café 한", {"separate accents": 2}),
        ("no\u00a0break  here", "no break here", {"unusual spaces": 1, "extra spaces": 1}),
        ("“It’s ﬁne”", '"It\'s fine"', {"curly quotes": 3, "ligatures": 1}),
        ("a line that is well-\r\nknown", "a line that is well-known", {"line ends": 1, "wrapped lines": 1}),
    ],
)
def test_changes_are_counted_by_category(text, expected_text, expected_counts):
    variants, counts = build_text_variants(text)
    assert variants[0].text == text
    assert (variants[-1].text, counts) == (expected_text, expected_counts)


@pytest.mark.parametrize(
    "text",
    [
        "Он пришёл с работы, а сор у окна остался. Это Python с NumPy и всё.",
        "Ο ήλιος και το νερό",
        "Match tonight‼\ufe0f Tickets ℹ\ufe0f are sold at gate 1\ufe0f\u20e3 of the club⁉\ufe0f",
        "\u182c\u1820\u1837\u180e\u1820 \u182e\u1823\u1829\u202f\u1824\u1828",
        "水印是一种统计信号，读者看不见它。",
        "می\u200cخواهم 👩\u200d🔬 ❤\ufe0f",
        "Işık kapalı, with α = 0.05",
        "Title\n\nA paragraph that is a good deal longer than the others in this text.\n\n- one\n\n- two",
    ],
)
def test_natural_text_has_one_variant(text):
    variants, counts = build_text_variants(text)
    assert ([variant.text for variant in variants], counts) == ([text], {})


@pytest.mark.parametrize(
    "text",
    [
        "Он пришёл с работы, а сор у окна остался. Это Python и всё.",
        "Οι ψαράδες βγήκαν το πρωί στη θάλασσα, αν και ο άνεμος φυσούσε.",
        "渔民们早上出海，虽然北风很大，天空一片灰色。",
    ],
)
def test_homoglyph_edit_is_reversed_in_other_scripts(text):
    (edited,) = edit([text], "homoglyphs", rate=1)
    assert edited != text == build_text_variants(edited)[0][-1].text


@pytest.mark.parametrize("width", [40, 72, 120])
def test_wrapped_lines_are_joined_and_paragraphs_are_preserved(width):
    paragraphs = [get_human_text(150), "A heading", get_human_text(150, 1000)]
    wrapped = "\n\n".join(textwrap.fill(paragraph, width) for paragraph in paragraphs).replace("\n", "\r\n")
    assert build_text_variants(wrapped)[0][-1].text == "\n\n".join(paragraphs)


def test_one_variant_preserves_quotes_and_line_breaks_of_obfuscated_text():
    original = "She said “no” and\nleft."
    assert original in [variant.text for variant in build_text_variants(original.replace("a", "а\u200b"))[0]]


@given(st.lists(st.sampled_from(["word", "7", " ", "  ", "\r\n", "\n", "\u200b", "\u00a0", "ﬃ", "“", "о", "-"])))
def test_variant_offsets_map_to_original_offsets(pieces):
    text = "".join(pieces)
    expected_offsets = [match.start() for match in re.finditer("7", text)]
    for variant in build_text_variants(text)[0]:
        assert [
            variant.to_original_offset(match.start()) for match in re.finditer("7", variant.text)
        ] == expected_offsets
        assert variant.to_original_offset(len(variant.text)) == len(text)


def test_chunked_tokenization_matches_single_pass(monkeypatch):
    monkeypatch.setattr(tokens, "CHUNK_CHARACTERS", 100)
    text, vocabulary = "é " + get_human_text(500), load_vocabulary(TARGET)
    tokenized, empty = tokens.tokenize_texts(vocabulary, [text, ""])
    assert len(tokenized.token_boundaries) > 10 and len(empty.ids) == 0
    assert tokenized.ids.tolist() == vocabulary.encode(text, as_prompt=False)
    offsets = [tokenized.get_character_offset(index) for index in range(len(tokenized.ids) + 1)]
    assert offsets == [*vocabulary.get_token_offsets(text), len(text)]


@pytest.mark.parametrize("adds_prefix_space", [False, True])
def test_tokenization_by_word_matches_single_pass(monkeypatch, adds_prefix_space):
    monkeypatch.setattr(tokens, "BATCH_CHARACTERS", 100)
    vocabulary = Vocabulary(TARGET)
    if adds_prefix_space:  # Llama 2's tokenizer prepends a space to every input, and so to every separate word.
        vocabulary._tokenizer.backend_tokenizer.normalizer = Prepend(" ")
    texts = [get_human_text(300), "", " ", " a  b, \n c. \t你好 é 12 345 it's ", get_human_text(100, 250)]
    assert tokens._WordEncoder(vocabulary).matches_tokenizer() != adds_prefix_space
    expected_ids = vocabulary.encode_all(texts, as_prompt=False)
    assert [text.ids.tolist() for text in tokens.tokenize_texts(vocabulary, texts)] == expected_ids
