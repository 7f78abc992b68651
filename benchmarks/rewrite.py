"""Detection, meaning and CPU time after the edits that use a model.

python benchmarks/rewrite.py replies REPLIES.jsonl --model TOKENIZER --watermark synthid --watermark-config mark.json
python benchmarks/rewrite.py widths     # `keyed` replies of a small chat model, at each context width
"""

import argparse
import os
import time
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from smoothmark import TextDetector, edit, generate, serve
from smoothmark_attacker.edits.entailment import load_classifier
from smoothmark_attacker.edits.meaning import measure_meaning
from smoothmark_shared.text_files import TEXT_FIELDS, read_rows

KEY = 5804419326750911
TOPICS = ("why people keep pets", "how to plan a trip", "the joys of cooking", "why cities need parks")
PROMPTS = [f"{form} {topic}." for form in ("Write an essay on", "Write a blog post about") for topic in TOPICS]


def measure_edit(label, texts, detector, name, **options):
    """The CPU time includes loading the paraphraser."""
    load_classifier()
    start = time.process_time()
    edited = edit(texts, name, **options)
    seconds = (time.process_time() - start) / len(texts)
    meaning, entailed = map(fmean, zip(*measure_meaning(texts, edited), strict=True))
    before, after = (
        f"z {fmean(verdict.z or 0 for verdict in verdicts):.2f}, "
        f"{sum(bool(verdict.watermarked) for verdict in verdicts)} of {len(texts)} flagged"
        for verdicts in (detector.detect(texts), detector.detect(edited))
    )
    print(f"{label}: {before} -> {after}; meaning {meaning:.2f}, entailed {entailed:.2f}, {seconds:.1f} CPU s a text")
    return edited


def benchmark_replies(options):
    texts = [row.text for row in read_rows(options.file, TEXT_FIELDS)][: options.texts]
    detector = TextDetector(options.model, options.watermark, watermark_config=options.watermark_config)
    return measure_edit(options.edit, texts, detector, options.edit)


def benchmark_context_widths(options):
    for width in options.widths:
        watermark = {"watermark": "keyed", "key": KEY, "watermark_config": {"context_width": width}}
        with serve(model=options.model, **watermark) as server:
            settings = {"url": server.url, "reference": options.model, "max_tokens": options.max_tokens}
            rows = generate(PROMPTS[: options.texts], method="watermarked", chat=True, **settings).texts
        texts = [row["text"] for row in rows]
        detector = TextDetector(options.model, **watermark)
        for rewrite_width in dict.fromkeys((4, width) if options.matched else (4,)):
            label = f"context width {width}, --context-width {rewrite_width}"
            measure_edit(label, texts, detector, "rewrite", context_width=rewrite_width)


if __name__ == "__main__":
    parts = {"replies": benchmark_replies, "widths": benchmark_context_widths}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--watermark")
    parser.add_argument("--watermark-config")
    parser.add_argument("--edit", default="rewrite")
    parser.add_argument("--texts", type=int, help="Default: all.")
    parser.add_argument("--max-tokens", type=int, default=120)
    parser.add_argument("--widths", type=int, nargs="+", default=[0, 1, 2, 4])
    parser.add_argument("--matched", action="store_true", help="Also rewrite for each watermark's own context width.")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        os.environ["SMOOTHMARK_KEY_FILE"] = str(Path(directory, "keys.json"))  # `serve` records its watermark there.
        parts[arguments.part](arguments)
