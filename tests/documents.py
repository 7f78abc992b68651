"""Watermarked text that is generated without a model, and document files that contain it."""

import io
import re
import textwrap
from functools import cache

import docx
import matplotlib
import numpy as np
import torch
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from support import HUMAN_TEXT, KEY, TARGET, create_watermark, load_vocabulary

HUMAN_WORDS = re.sub(r"[^\w.,;()]+", " ", HUMAN_TEXT).split()


def get_human_text(words, start=0):
    return " ".join(HUMAN_WORDS[start : start + words])


@cache
def generate_watermarked_text(tokens=170, scheme="2gram", key=KEY, gamma=0.5, seed=0, extras=()):
    """Sample common words from watermarked uniform logits. A random one of `extras` is inserted every few tokens."""
    vocabulary, rng = load_vocabulary(TARGET), np.random.default_rng(seed)
    word_ids = [
        token_id for token_id in range(300, 3000) if re.fullmatch(rb" [a-z]{3,}", vocabulary.token_bytes[token_id])
    ]
    watermark, token_ids = create_watermark(TARGET, scheme, key, gamma), vocabulary.encode(" first of all")
    while len(token_ids) < tokens:
        if extras and len(token_ids) % 3 == 0:
            token_ids += vocabulary.encode(extras[rng.integers(len(extras))])
        weights = watermark.mark([token_ids], torch.zeros(1, vocabulary.size))[0, word_ids].double().softmax(0).numpy()
        token_ids.append(int(rng.choice(word_ids, p=weights)))
    return vocabulary.decode(token_ids)


def build_docx(*paragraphs, cell=""):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    document.add_table(1, 1).cell(0, 0).text = cell
    document.save(file := io.BytesIO())
    return file.getvalue()


def build_pdf(*pages):
    """Each argument is a page's text. None creates a page with an image and no text."""
    with matplotlib.rc_context({"pdf.use14corefonts": True}), PdfPages(file := io.BytesIO()) as pdf:
        for text in pages:
            figure = Figure((8, 11))
            if text is None:
                figure.figimage(np.eye(40))
            else:
                figure.text(0.05, 0.95, textwrap.fill(text, 80), va="top")
            pdf.savefig(figure)
    return file.getvalue()
