"""Compare each scheme's detector throughput with its original implementation's, from token ids to scores.

python benchmarks/detection.py [SCHEME...]
"""

import hashlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoTokenizer, SynthIDTextWatermarkingConfig, WatermarkDetector

from harness import load_transformers_model
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.models.vocabulary import Vocabulary

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from third_party_code import create_markllm_watermark, import_third_party

MODEL, KEY, LENGTH = "openai-community/gpt2", 15485863, 200
MARKLLM = {"gamma": 0.5, "delta": 2.0, "hash_key": KEY, "prefix_length": 1, "z_threshold": 4.0}
TokenSequences = list[list[int]]
BaselineFactory = Callable[[dict[str, Any]], Callable[[TokenSequences], object]]


def create_transformers_detector(config: dict[str, Any]) -> Callable[[TokenSequences], object]:
    detector = WatermarkDetector(AutoConfig.from_pretrained(MODEL), "cpu", {"greenlist_ratio": 0.25, **config})
    return lambda texts: detector(torch.tensor(texts))


def create_synthid_detector(config: dict[str, Any]) -> Callable[[TokenSequences], object]:
    """Use transformers' g-values and repetition mask on the whole batch."""
    processor = SynthIDTextWatermarkingConfig(**config).construct_processor(0, "cpu")

    def score_batch(texts: TokenSequences) -> object:
        ids = torch.tensor(texts)
        mask = processor.compute_context_repetition_mask(ids)
        return (processor.compute_g_values(ids).sum(2) * mask).sum(1) / mask.sum(1)

    return score_batch


def create_vllm_detector(config: dict[str, Any]) -> Callable[[TokenSequences], object]:
    gumbel = import_third_party("vllm.v1.watermarking.gumbel")
    detector = (gumbel.DualKeyGumbelWatermarkDetector if "algorithm" in config else gumbel.GumbelWatermarkDetector)(KEY)
    return lambda texts: list(map(detector.detect, texts))


def create_sglang_detector(config: dict[str, Any]) -> Callable[[TokenSequences], object]:
    detector = import_third_party("sglang.srt.sampling.watermarking.detector").WatermarkDetector(**config)
    return lambda texts: list(map(detector.detect_tokens, texts))


def create_markllm_detector(config: dict[str, Any]) -> Callable[[TokenSequences], object]:
    name = config["algorithm_name"]
    model = None if name == "KGW" else load_transformers_model(MODEL)
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(config, file)
        file.flush()
        utils = create_markllm_watermark(name, file.name, model, AutoTokenizer.from_pretrained(MODEL)).utils

    def score_sequence(ids: torch.Tensor) -> object:
        return utils.score_sequence(ids, *([utils.calculate_entropy(model, ids)] if model else []))

    return lambda texts: list(map(score_sequence, torch.tensor(texts)))


def create_permutation_detector(config: dict[str, Any]) -> Callable[[TokenSequences], object]:
    """A lower bound for detectors that are not published as wheels: one hash and one `randperm` per token."""

    def compute_rank(ngram: list[int]) -> object:
        seed = int.from_bytes(hashlib.sha256(np.array(ngram).tobytes()).digest()[:4])
        return (torch.randperm(50257, generator=torch.Generator().manual_seed(seed)) == ngram[-1]).nonzero()

    return lambda texts: [compute_rank(ids[end - 5 : end]) for ids in texts for end in range(5, len(ids))]


# Each case is (label, scheme name, configuration, baseline factory, text count).
CASES: list[tuple[str, str, dict[str, Any], BaselineFactory | None, int]] = [
    ("lefthash", "transformers", {"hashing_key": KEY}, create_transformers_detector, 32),
    (
        "selfhash, width 4",
        "transformers",
        {"seeding_scheme": "selfhash", "context_width": 4},
        create_transformers_detector,
        32,
    ),
    ("synthid", "synthid", {"keys": list(range(1000, 1030)), "ngram_len": 5}, create_synthid_detector, 400),
    ("vllm", "vllm", {"key": KEY}, create_vllm_detector, 400),
    ("vllm, dual key", "vllm", {"key": KEY, "algorithm": "dual_key_gumbel"}, create_vllm_detector, 400),
    ("sglang", "sglang", {"key": "2a"}, create_sglang_detector, 400),
    (
        "kgw",
        "kgw",
        MARKLLM | {"algorithm_name": "KGW", "f_scheme": "time", "window_scheme": "left"},
        create_markllm_detector,
        32,
    ),
    ("sweet", "sweet", MARKLLM | {"algorithm_name": "SWEET", "entropy_threshold": 0.9}, create_markllm_detector, 4),
    ("ewd", "ewd", MARKLLM | {"algorithm_name": "EWD"}, create_markllm_detector, 4),
    ("dipmark (stand-in)", "dipmark", {}, create_permutation_detector, 32),
    ("our selfhash (stand-in)", "selfhash", {}, create_permutation_detector, 32),
    *((name, name, {}, None, 400) for name in ("unigram", "2gram", "3gram", "keyed", "gumbel")),
]


def measure_tokens_per_second(
    detect: Callable[[TokenSequences], object], texts: TokenSequences, warmup_texts: TokenSequences
) -> float:
    detect(warmup_texts)
    start = time.process_time()
    detect(texts)
    return LENGTH * len(texts) / (time.process_time() - start)


def main() -> None:
    torch.set_num_threads(1)
    vocabulary = Vocabulary(MODEL)
    ids = vocabulary.encode(" ".join(" ".join(topics.values()).split()))
    texts = [ids[start : start + LENGTH] for start in range(0, len(ids) - LENGTH, LENGTH)]
    print(f"Tokens a second on one core, for texts of {LENGTH} tokens\n{'':24}{'texts':>6}{'ours':>12}{'theirs':>10}")
    for label, name, config, create_baseline, count in CASES:
        if name in (sys.argv[1:] or [name]):
            watermark = WatermarkSettings(watermark=name, watermark_config=config).build_watermark(vocabulary, KEY)
            our_rate = measure_tokens_per_second(TokenDetector(watermark).detect_sequences, texts[:count], texts[-2:])
            line = f"{label:24}{count:6}{our_rate:12,.0f}"
            if create_baseline:
                baseline_rate = measure_tokens_per_second(create_baseline(config), texts[:count], texts[-2:])
                line += f"{baseline_rate:10,.0f}{our_rate / baseline_rate:7.1f}×"
            print(line, flush=True)
    for name in ("2gram", "keyed"):
        watermark = WatermarkSettings(watermark=name).build_watermark(vocabulary, KEY)
        logits = torch.zeros(16, vocabulary.size)
        watermark.mark([[0]] * 16, logits)
        start = time.process_time()
        for step in range(100):
            watermark.mark([[16 * step + row] for row in range(16)], logits)
        print(
            f"Watermarking a token after a new context with {name}: {(time.process_time() - start) / 1600 * 1e6:.0f} µs"
        )


if __name__ == "__main__":
    main()
