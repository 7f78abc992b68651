"""Measure the detection rate beside each project's own detector, at an equal false-positive rate on human text.

python benchmarks/power.py peers HUMAN.jsonl...
python benchmarks/power.py replies REPLIES.jsonl TOKENIZER CONFIG.json [ENTROPY_MODEL]   SynthID texts, cut short
"""

import sys
from pathlib import Path

import numpy as np
import torch

from harness import OPENINGS
from smoothmark_server.detection import TextDetector
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.watermarks import Watermark, WatermarkParams
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.sampling import create_rng, sample_tokens
from smoothmark_shared.models.vocabulary import Vocabulary
from smoothmark_shared.text_files import TEXT_FIELDS, read_rows

MODEL, TEMPERATURE, TOP_K = "distilbert/distilgpt2", 0.7, 50
LENGTH, TEXT_COUNT, KEY_COUNT = 32, 192, 16
HUMAN_RATES, MODEL_RATES, BOOTSTRAP_COUNT = (0.001, 0.01), (0.01,), 200
REPLY_LENGTHS = (50, 100, 150, 200)
SCHEMES = {
    "transformers": ("transformers", {"bias": 1.0}),
    "kgw": ("kgw", {"delta": 1.0}),
    "dipmark": ("dipmark", {}),
    "synthid, DeepMind's": ("synthid", {"ngram_len": 5, "top_k": 40, "detector_type": "weighted_mean"}),
    "vllm": ("vllm", {}),
    "sglang": ("sglang", {}),
    "textseal": ("textseal", {"watermark_type": "textseal", "ngram": 3}),
}


def generate_texts(runner: ModelRunner, prompts: list[list[int]], watermarks: list[Watermark]) -> list[list[int]]:
    runner.clear_cache()
    texts, generators = [list(prompt) for prompt in prompts], [create_rng(1, row) for row in range(len(prompts))]
    for step in range(LENGTH):
        distributions = []
        for watermark, ids, logits in zip(watermarks, texts, runner.compute_next_logits(texts).split(1), strict=True):
            values, indices = watermark.mark_replies([ids], [step], logits)[0].topk(TOP_K)
            probabilities = torch.zeros_like(logits[0]).scatter_(0, indices, (values / TEMPERATURE).softmax(-1))
            distributions.append(watermark.steer(ids, step, probabilities))
        for ids, token in zip(texts, sample_tokens(torch.stack(distributions), generators).tolist(), strict=True):
            ids.append(token)
    return [ids[-LENGTH:] for ids in texts]


def compute_statistics(watermark: Watermark, texts: list[list[int]]) -> np.ndarray:
    """Return our statistic and the project's for each text, shape [text_count, 2]. Higher values are evidence."""
    rows = []
    for detection in TokenDetector(watermark).detect_sequences(texts):
        report = detection.original
        p_value = report.get("p_value", report.get("p_value_unweighted"))
        rows.append((detection.adjusted_z, report["score"] if p_value is None else -p_value))
    return np.array(rows)


def compute_flag_probabilities(statistics: np.ndarray, null: np.ndarray, rate: float) -> np.ndarray:
    """Return each text's probability of being flagged, shape [text_count, 2], at exactly `rate` of `null`.

    A count of green tokens has many ties, so a text on the threshold is flagged with the probability that fills `rate`.
    """
    thresholds = np.quantile(null, 1 - rate, axis=0, method="higher")
    tie_probabilities = (rate - (null > thresholds).mean(0)) / (null == thresholds).mean(0)
    return (statistics > thresholds) + (statistics == thresholds) * tie_probabilities


def format_comparison(statistics: np.ndarray, null: np.ndarray, rate: float) -> str:
    """The interval is a paired bootstrap's, which resamples both the watermarked texts and the null texts."""
    rng, differences = create_rng(2), []
    for _ in range(BOOTSTRAP_COUNT):
        resampled_statistics, resampled_null = rng.choice(statistics, len(statistics)), rng.choice(null, len(null))
        differences.append(np.subtract(*compute_flag_probabilities(resampled_statistics, resampled_null, rate).mean(0)))
    ours, theirs = 100 * compute_flag_probabilities(statistics, null, rate).mean(0)
    low, high = 100 * np.quantile(differences, (0.025, 0.975))
    return f"{ours:.0f}% against {theirs:.0f}% ({low:+.0f} to {high:+.0f})"


def read_windows(vocabulary: Vocabulary, path: Path) -> list[list[int]]:
    """Split each text of `path` into disjoint windows of `LENGTH` tokens."""
    encoded = vocabulary.encode_all([row.text for row in read_rows(path, TEXT_FIELDS)], as_prompt=False)
    return [ids[start : start + LENGTH] for ids in encoded for start in range(0, len(ids) - LENGTH + 1, LENGTH)]


def compare_with_peers(paths: list[Path]) -> None:
    vocabulary, runner = Vocabulary(MODEL), ModelRunner.from_pretrained(MODEL)
    prompts = vocabulary.encode_all([OPENINGS[row % len(OPENINGS)] for row in range(TEXT_COUNT)])
    nulls = {path.name: (read_windows(vocabulary, path), HUMAN_RATES) for path in paths}
    unwatermarked = generate_texts(runner, prompts, [Watermark(WatermarkParams(vocabulary.size, 0))] * TEXT_COUNT)
    nulls["unwatermarked model texts"] = unwatermarked, MODEL_RATES
    print(f"Of {TEXT_COUNT} texts, those that our statistic and its project's flag, and the difference's 95% interval")
    for label, (name, config) in SCHEMES.items():
        watermarks = [
            WatermarkSettings(watermark=name, watermark_config=config, key=int(key)).build_watermark(vocabulary)
            for key in create_rng(0).integers(2**62, size=KEY_COUNT) | 1
        ]
        marked = generate_texts(
            runner, prompts, [watermarks[row * KEY_COUNT // TEXT_COUNT] for row in range(TEXT_COUNT)]
        )
        texts_by_key = np.reshape(marked, (KEY_COUNT, -1, LENGTH)).tolist()
        statistics = np.concatenate(list(map(compute_statistics, watermarks, texts_by_key)))
        print(label)
        for source, (null_texts, rates) in nulls.items():
            null = np.concatenate([compute_statistics(watermark, null_texts) for watermark in watermarks])
            for rate in rates:
                comparison = format_comparison(statistics, null, rate)
                print(f"  at {rate:.1%} of {source} ({len(null_texts)} × {KEY_COUNT} keys): {comparison}", flush=True)


def measure_replies(path: Path, tokenizer: str, config: str, entropy_model: str | None = None) -> None:
    detector = TextDetector(tokenizer, "synthid", watermark_config=config, entropy_model=entropy_model)
    encoded = detector.vocabulary.encode_all([row.text for row in read_rows(path, TEXT_FIELDS)], as_prompt=False)
    for length in REPLY_LENGTHS:
        verdicts = detector.detect([detector.vocabulary.decode(ids[:length]) for ids in encoded])
        print(f"{length} tokens: {sum(bool(verdict.watermarked) for verdict in verdicts)} of {len(verdicts)} flagged")


if __name__ == "__main__":
    if sys.argv[1] == "peers":
        compare_with_peers(list(map(Path, sys.argv[2:])))
    else:
        measure_replies(Path(sys.argv[2]), *sys.argv[3:])
