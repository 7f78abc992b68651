"""`detect` on documents, and `edit`.

python benchmarks/documents.py passages --human human.jsonl    # recall and span error for a pasted passage
python benchmarks/documents.py rates --human human.jsonl       # false positives, with span search and normalization
python benchmarks/documents.py speed
python benchmarks/documents.py edits                           # edit throughput
python benchmarks/documents.py survival                        # detection and similarity after each edit
"""

import argparse
import json
import os
import tempfile
import textwrap
from collections.abc import Callable
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import httpx
import numpy as np

from harness import OPENINGS, SMOOTHMARK, start_server_process, time_command, time_function
from smoothmark_attacker.edits import EDITS, edit, meaning_kept
from smoothmark_server.detection import DetectorTarget, DocumentDetector, TextDetector
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.models.vocabulary import Vocabulary
from smoothmark_shared.text_files import read_rows

KEY, PASSAGE_TOKENS, DOCUMENT_WORDS = 4481891911369680483, 170, 5000
TRANSFORMS: dict[str, Callable[[str], str]] = {
    "as written": str,
    "wrapped, CRLF": lambda text: "\r\n".join(
        line for paragraph in text.split("\n") for line in textwrap.wrap(paragraph) or [""]
    ),
    "look-alikes": lambda text: text.translate(str.maketrans("aeocp ", "аеоср\u00a0")),
}


def load_human_words(paths: list[Path]) -> list[str]:
    texts = [row.text for path in paths for row in read_rows(path, ("gold_completion", "text"))]
    return " ".join(texts or topics.values()).split()


def load_watermarked_texts(options: argparse.Namespace, scheme: str) -> list[str]:
    """Generate texts with a real server, and cache them in `options.keep`."""
    path = options.keep / f"{Path(options.model).name}-{scheme}-{options.texts}.json"
    if not path.exists():
        serve_command = [*SMOOTHMARK, "serve", "--model", options.model, "--watermark", scheme, "--key", KEY]
        prompts = [OPENINGS[index % len(OPENINGS)] for index in range(options.texts)]
        body = {"max_tokens": PASSAGE_TOKENS, "ignore_eos": True, "top_p": 0.9}
        with start_server_process(serve_command) as (root_url, _):
            responses = [
                httpx.post(
                    f"{root_url}/v1/completions", json=body | {"prompt": prompts[start : start + 16]}, timeout=None
                ).json()
                for start in range(0, len(prompts), 16)
            ]
        path.write_text(json.dumps([choice["text"] for response in responses for choice in response["choices"]]))
    return json.loads(path.read_text())


def benchmark_passages(options: argparse.Namespace) -> None:
    words = load_human_words(options.human)
    for scheme in options.schemes:
        texts, detector = load_watermarked_texts(options, scheme), TextDetector(options.model, scheme, KEY)
        standalone_verdicts = detector.detect(texts)
        print(
            f"{scheme}: alone,"
            f" {sum(bool(verdict.watermarked) for verdict in standalone_verdicts)} of {len(texts)} are flagged,",
            end=" ",
        )
        print(f"at a median z of {np.median([verdict.z for verdict in standalone_verdicts]):.1f}")
        for name, transform in TRANSFORMS.items():
            rng, documents, expected_spans = np.random.default_rng(0), [], []
            for text in texts:
                first = rng.integers(len(words) - DOCUMENT_WORDS)
                middle = first + rng.integers(DOCUMENT_WORDS)
                parts = " ".join(words[first:middle]), text.strip(), " ".join(words[middle : first + DOCUMENT_WORDS])
                before, passage, after = map(transform, parts)
                documents.append(f"{before} {passage} {after}")
                expected_spans.append((len(before) + 1, len(before) + 1 + len(passage)))
            errors, false_span_count = [], 0
            for verdict, (start, end) in zip(detector.detect(documents), expected_spans, strict=True):
                hits = [span for span in verdict.spans if span.start < end and start < span.end]
                false_span_count += len(verdict.spans) - len(hits)
                errors += [max(abs(hits[0].start - start), abs(hits[-1].end - end))] if hits else []
            median, percentile_90 = np.percentile(errors, [50, 90])
            print(f"  {name}: {len(errors)} found, {false_span_count} stray spans;", end=" ")
            print(
                f"the worse edge is off by {median:.0f} characters on median,"
                f" {percentile_90:.0f} at the 90th percentile"
            )


def benchmark_false_positives(options: argparse.Namespace) -> None:
    """Each text is hard-wrapped and has typographic quotes, so that the detector tests several variants of it."""
    words, vocabulary = load_human_words(options.human), Vocabulary(options.model)
    for scheme, length in product(options.schemes, (400, DOCUMENT_WORDS)):
        starts = np.random.default_rng(0).permutation(range(0, len(words) - length, length))[: options.texts]
        texts = [textwrap.fill(" ".join(words[start : start + length])).replace("'", "’") for start in starts]
        keys = np.random.default_rng(length).integers(2**62, size=options.keys).tolist()
        targets = (
            DetectorTarget(WatermarkSettings(watermark=scheme, key=key).build_watermark(vocabulary), vocabulary)
            for key in keys
        )
        p_values = np.array(
            [[verdict.p_value for verdict in DocumentDetector([target]).detect_documents(texts)] for target in targets]
        )
        formatted_rates = ", ".join(f"{(p_values < rate).mean():.2%} at {rate:g}" for rate in (0.05, 0.01, 0.001))
        print(f"{scheme}, {len(texts)} texts of {length} words × {len(keys)} keys: {formatted_rates};", end=" ")
        print(f"the worst key flags {(p_values < 0.05).sum(1).max()} at 0.05; min p {p_values.min():.1g}")


def sample_texts(words: list[str], count: int, length: int) -> list[str]:
    """Concatenate random 10-word spans, so that a long input does not repeat one text."""
    starts = np.random.default_rng(0).integers(len(words) - 10, size=(count, length // 10)).tolist()
    return [" ".join(word for start in row for word in words[start : start + 10]) for row in starts]


def benchmark_detection_speed(options: argparse.Namespace) -> None:
    words, scheme = load_human_words(options.human), options.schemes[0]
    for count, length in ((1, 200), (1000, 200), (10_000, 200), (1, 100_000), (1, 1_000_000)):
        texts, label = sample_texts(words, count, length), f"{scheme}, {count:,} × {length:,} words"
        with tempfile.TemporaryDirectory() as directory:
            for index, text in enumerate(texts):
                Path(directory, f"{index}.txt").write_text(text)
            time_command(label, "detect", directory, "--model", options.model, "--watermark", scheme, "--key", KEY)
        time_function(label, TextDetector(options.model, scheme, KEY).detect, texts)


def benchmark_edit_speed(options: argparse.Namespace) -> None:
    for count in (1000, 10_000):
        texts = sample_texts(load_human_words(options.human), count, 150)
        for name in EDITS.names:
            if not EDITS.load_class(name).costly:
                edit(texts[:1], name)  # Load the edit's models before timing.
                time_function(f"{name}, {count:,} texts", edit, texts, name)
        with tempfile.TemporaryDirectory() as directory:
            (file := Path(directory, "texts.txt")).write_text("\n".join(texts))
            arguments = ("edit", file, "--lines", "--edit", "typos", "--out", Path(directory, "out"))
            time_command(f"typos, {count:,} texts, unmeasured", *arguments, "--no-measure")
            file.write_text("\n".join(texts[: count // 50]))
            time_command(f"typos, {count // 50} texts, measured", *arguments[:-1], Path(directory, "measured"))


def benchmark_edit_robustness(options: argparse.Namespace) -> None:
    """Measure the detection rate and semantic similarity after each cheap edit."""
    texts = load_watermarked_texts(options, options.schemes[0])
    detector = TextDetector(options.model, options.schemes[0], KEY)
    for name in EDITS.names:
        if not (edit_class := EDITS.load_class(name)).costly:
            verdicts = detector.detect(edited := edit(texts, name))
            flagged, similarity = (
                sum(bool(verdict.watermarked) for verdict in verdicts),
                np.mean(meaning_kept(texts, edited)),
            )
            z = np.median([verdict.z for verdict in verdicts])
            print(
                f"{name} at {edit_class.default_rate}: {flagged} of {len(texts)} flagged,"
                f" z {z:.1f}, meaning {similarity:.2f}"
            )


if __name__ == "__main__":
    parts = {
        "passages": benchmark_passages,
        "rates": benchmark_false_positives,
        "speed": benchmark_detection_speed,
        "edits": benchmark_edit_speed,
        "survival": benchmark_edit_robustness,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--human", type=Path, nargs="*", default=[], help="Default: Python's manual.")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--schemes", nargs="+", default=["2gram", "unigram", "gumbel"])
    parser.add_argument("--texts", type=int, default=64)
    parser.add_argument("--keys", type=int, default=20)
    parser.add_argument("--keep", type=Path, default=Path("out/documents"), help="The cache directory for texts.")
    arguments = parser.parse_args()
    arguments.keep.mkdir(parents=True, exist_ok=True)
    # Keep the benchmark's keys out of the user's key file.
    os.environ["SMOOTHMARK_KEY_FILE"] = str(arguments.keep / "key.json")
    parts[arguments.part](arguments)
