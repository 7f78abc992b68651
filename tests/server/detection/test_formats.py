"""Each format yields the text that a reader sees, once, and reports the parts that were not read."""

import codecs
import io
import os
import re
import textwrap
import zipfile
from email.message import EmailMessage

import pytest

from documents import build_docx, build_pdf, generate_watermarked_text, get_human_text
from smoothmark_server.detection import Finding, TextDetector
from smoothmark_server.detection.parsing.documents import read_documents
from smoothmark_server.detection.parsing.formats.dispatch import extract_text
from smoothmark_server.detection.parsing.formats.pdf import is_garbled
from smoothmark_server.detection.parsing.line_numbers import remove_line_numbers
from smoothmark_server.detection.variant_plan import plan_variants
from support import KEY, TARGET

SENTENCE = "The café’s owner said “no”, and the naïve guests left before the evening was over."


def build_zip(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def build_mail(text, attachments=(), encoding="base64"):
    (message := EmailMessage()).set_content(text, cte=encoding)
    for name, content in attachments:
        message.add_attachment(content, "application", "octet-stream", filename=name)
    return message.as_bytes()


def test_each_format_and_encoding_yields_the_same_text(tmp_path):
    files = {
        "a.eml": build_mail(SENTENCE),
        "padded.eml": build_mail(SENTENCE).replace(b"\n", b"  \n"),
        "padded-qp.eml": build_mail(SENTENCE, encoding="quoted-printable").replace(b"\n", b"  \n"),
        "cr.eml": build_mail(SENTENCE, encoding="quoted-printable").replace(b"\n", b"\r"),
        "mail": build_mail(SENTENCE, encoding="quoted-printable"),
        "attached.eml": build_mail("", [("essay.docx", build_docx(SENTENCE))]),
        "a.docm": build_docx(SENTENCE),
        "a.odt": build_zip({"content.xml": f"<d><body><p>{SENTENCE}<annotation><p>No</p></annotation></p></body></d>"}),
        "a.rtf": (r"{\rtf1\ansi {\v Hidden}" + SENTENCE + "}").encode("cp1252"),
        "a.html": f"<style>.x{{display:none}}</style><p>{SENTENCE}<del>a</del><b class=x>b</b><i hidden>c".encode(),
        "utf16.txt": SENTENCE.encode("utf-16"),
        "cp1252.txt": SENTENCE.encode("cp1252"),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    texts = {document.source: document.text.strip() for document in read_documents([tmp_path])}
    assert texts == {str(tmp_path / name): SENTENCE for name in files}


def test_word_file_yields_visible_text_once_with_footnotes_and_embedded_html():
    text_box = "<txbxContent><p><r><t>Box</t></r></p></txbxContent>"
    body = (
        "<p><r><t>One</t><footnoteReference id='2'/></r><r><rPr><vanish/></rPr><t>hidden</t></r>"
        f"<moveFrom><r><t>moved</t></r></moveFrom><r><Choice>{text_box}</Choice><Fallback>{text_box}</Fallback></r>"
        "<moveTo><r><t> two</t></r></moveTo></p><altChunk id='c'/>"
    )
    files = {
        "_rels/.rels": "<R><R Id='a' Type='x/officeDocument' Target='/word/d.xml'/></R>",
        "word/_rels/d.xml.rels": "<R><R Id='b' Type='x/footnotes' Target='f.xml'/><R Id='c' Target='c.html'/>"
        "<R Id='d' Type='x/image' Target='../NULL'/></R>",
        "word/d.xml": f"<document xmlns='http://purl.oclc.org/ooxml/wordprocessingml/main'>{body}</document>",
        "word/f.xml": "<f><footnote id='2'><p><r><t>Note</t></r></p></footnote></f>",
        "word/c.html": "<p>Embedded",
    }
    assert extract_text("office", build_zip(files)).text == "One two\n\nBox\n\nEmbedded\n\nNote"


def test_pdf_headers_page_numbers_and_line_numbers_are_dropped():
    bodies = [get_human_text(90, start) for start in (0, 500)]
    pages = [f"{'Draft of the essay':<79} {body} {'':<80}Page {number}" for number, body in enumerate(bodies, 1)]
    assert extract_text("PDF", build_pdf(*pages)).text.split() == " ".join(bodies).split()
    lines = textwrap.wrap(bodies[0], 50)
    assert remove_line_numbers("\n".join(f"{n:03} {line}" for n, line in enumerate(lines, 55))) == "\n".join(lines)
    assert is_garbled(codecs.encode(bodies[0], "rot13")) and not is_garbled(bodies[0])


def test_unread_part_is_never_reported_as_no_evidence(tmp_path):
    (tmp_path / "a.pdf").write_bytes(build_pdf(get_human_text(200), None))
    (tmp_path / "b.eml").write_bytes(build_mail(get_human_text(200), [("scan.png", b"\x89PNG")]))
    (tmp_path / "c.pdf").write_bytes(build_pdf(generate_watermarked_text(), None))
    verdicts = TextDetector(TARGET, "2gram", KEY).detect(tmp_path)
    expected = [(Finding.PARTLY_READ, None), (Finding.PARTLY_READ, None), (Finding.WATERMARKED, True)]
    assert [(verdict.finding, verdict.watermarked) for verdict in verdicts] == expected
    assert [re.search(r"Not read: (\w+)", verdict.sentence)[1] for verdict in verdicts] == ["page", "scan", "page"]


@pytest.mark.parametrize(
    ("copied", "original"),
    [
        ("Plan\nCost: low\nTime: one day", "### Plan\n\n- **Cost**: low\n- **Time**: one day"),
        (
            "Do this:\nMix: well.\nBake: hot.\nEat: soon.",
            "Do this:\n\n1. **Mix**: well.\n\n2. **Bake**: hot.\n\n3. **Eat**: soon.",
        ),
        ("A\tB\n1\t2\n3\t4", "| A | B |\n| --- | --- |\n| 1 | 2 |\n| 3 | 4 |"),
    ],
)
def test_markdown_is_reconstructed_within_the_false_positive_rate(copied, original):
    variants, alpha_fractions, _ = plan_variants(copied)
    assert original in [variant.text for variant in variants] and sum(alpha_fractions) == pytest.approx(1)
    assert all(variant.to_original_offset(len(variant.text)) == len(copied) for variant in variants)
    assert len(plan_variants(original).variants) <= 2


def test_deep_directory_and_table_in_prose_are_read_and_earlier_result_is_skipped(tmp_path):
    directories = [tmp_path]
    for _ in range(1100):
        directories.append(directories[-1] / "d")
        directories[-1].mkdir()
    (essay := directories[-1] / "a.txt").write_text(text := "An essay\nAuthor\tText\nOrwell\t1984\nThe end.")
    (tmp_path / "page.html").write_text("<title>Watermark test</title><p>Quoted text")
    try:
        assert [document.text for document in read_documents([tmp_path])] == [text]
    finally:  # pytest removes directories recursively.
        essay.unlink()
        list(map(os.rmdir, directories[:0:-1]))
