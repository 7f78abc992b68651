"""Parsing files into documents. An unreadable file does not stop the others."""

import io
import zipfile
import zlib

from documents import build_docx, build_pdf, get_human_text
from smoothmark_server.detection.parsing.documents import read_documents
from smoothmark_server.detection.parsing.formats.base import MAX_FILE_BYTES, MAX_UNPACKED_BYTES
from smoothmark_server.detection.parsing.formats.dispatch import OLE_SIGNATURE
from smoothmark_server.detection.parsing.formats.html import extract_html


def write_and_parse(directory, files, **options):
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return {
        document.source.removeprefix(f"{directory}/"): document for document in read_documents([directory], **options)
    }


def build_minimal_pdf(stream=b"", trailer=b""):
    return (
        b"%%PDF-1.4\n1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj\n2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj\n"
        b"3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents 4 0 R>>endobj\n"
        b"4 0 obj<</Filter[/FlateDecode/FlateDecode]/Length %d>>stream\n%b\nendstream endobj\ntrailer<</Root 1 0 R%b>>"
    ) % (len(stream), stream, trailer)


def test_each_file_is_one_document_and_rows_retain_ids(tmp_path):
    text = get_human_text(120)
    documents = write_and_parse(
        tmp_path,
        {
            "a.TXT": "\ufeffone\r\ntwo\r\n",
            "b.md": "id|text\n-|-\n1|a",
            "inner/c.docx": build_docx("One.", "", "Two.", cell="In a table."),
            "d.pdf": build_pdf(text, None),
            "no-suffix": build_pdf("Short."),
            "e.csv": 'ID;Text\r\n007;"a\r\nb"\r\n',
            "f.jsonl": '{"id": 5, "token_ids": [1, 2]}\n{"text": "a", "token_ids": [3]}',
            ".hidden": "x",
            "~$c.docx": "x",
        },
    )
    assert documents.pop("a.TXT").text == "one\r\ntwo\r\n"
    assert documents.pop("b.md").text == "id|text\n-|-\n1|a"
    assert documents.pop("inner/c.docx").text == "One.\n\nTwo.\n\nIn a table."
    assert (documents["d.pdf"].text.split(), documents.pop("d.pdf").unread_pages) == (text.split(), 1)
    assert documents.pop("no-suffix").text == "Short."
    assert {name: (document.id, document.text, document.token_ids) for name, document in documents.items()} == {
        "e.csv, line 2": ("007", "a\r\nb", None),
        "f.jsonl, line 1": (5, "", [1, 2]),
        "f.jsonl, line 2": (None, "a", None),
    }


def test_lines_option_yields_one_document_per_line(tmp_path):
    documents = write_and_parse(tmp_path, {"a.txt": "one\r\n\r\ntwo"}, lines=True)
    assert {name: document.text for name, document in documents.items()} == {
        "a.txt, line 1": "one",
        "a.txt, line 3": "two",
    }


def test_html_extraction_matches_rendered_text():
    page = (
        '<meta charset="windows-1252"><title>No</title><style>p{}</style><h1>Caf\xe9</h1><p>One <b>bo</b>ld\n  word'
        "&amp;more<br>next<script>no()</script><ul><li>a<li>b</ul><pre>if x:\n  <i>y</i> &lt;b&gt;</pre>"
    )
    assert extract_html(page.encode("cp1252")).text == "Café\n\nOne bold word&more\nnext\n\na\n\nb\n\nif x:\n  y <b>"


def test_unreadable_file_reports_cause_and_other_files_are_parsed(tmp_path):
    with zipfile.ZipFile(bomb := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("word/document.xml", bytes(MAX_UNPACKED_BYTES + 1))
    with (tmp_path / "huge.txt").open("wb") as sparse:
        sparse.truncate(MAX_FILE_BYTES + 1)
    encryption_trailer = b"/Encrypt<</Filter/Standard/V 1/R 2/P -1/O<%b>/U<%b>>>/ID[<00><00>]" % (
        b"ab" * 32,
        b"cd" * 32,
    )
    invalid_files = {
        "bomb.docx": (bomb.getvalue(), "unpacks to more than the limit"),
        "broken.docx": (build_docx("a")[:900], "damaged"),
        "broken.pdf": (b"%PDF-1.4 nothing", "damaged"),
        "locked.docx": (OLE_SIGNATURE + bytes(600), "encrypted"),
        "locked.pdf": (build_minimal_pdf(trailer=encryption_trailer), "encrypted"),
        "scan.pdf": (build_pdf(None), "text recognition"),
        "empty.txt": (b" \n", "contains no text"),
        "binary.txt": (bytes(range(32)) * 40, "is not text"),
        "photo.png": (b"\x89PNG", ".png files are not read"),
        "ids.jsonl": (b'{"token_ids": [1, -2]}', "not a list of token ids"),
    }
    documents = write_and_parse(
        tmp_path, {name: content for name, (content, _) in invalid_files.items()} | {"z.docx": build_docx("Fine.")}
    )
    for name, (_, cause) in (invalid_files | {"huge.txt": (b"", "larger than the limit of 100 MiB")}).items():
        assert name in documents[name].error and cause in documents[name].error
    assert documents["z.docx"].text == "Fine."
    assert "No such file" in next(read_documents([tmp_path / "missing.txt"])).error


def test_pdf_decompression_bomb_does_not_affect_other_files(tmp_path):
    compressor = zlib.compressobj()
    first_block, repeated_block = (
        compressor.compress(b" " * (1 << 20)) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    documents = write_and_parse(
        tmp_path,
        {"a.pdf": build_minimal_pdf(zlib.compress(first_block + repeated_block * 3000)), "b.pdf": build_pdf("Fine.")},
    )
    assert "unpacks to more than the limit" in documents["a.pdf"].error
    assert documents["b.pdf"].text == "Fine."


def test_platform_without_sigprof_reports_error_and_reads_plain_text(tmp_path, monkeypatch):
    monkeypatch.delattr("signal.SIGPROF")
    documents = write_and_parse(tmp_path, {"a.html": "<p>One", "b.txt": "Two"})
    assert "needs Linux or macOS" in documents["a.html"].error and documents["b.txt"].text == "Two"
