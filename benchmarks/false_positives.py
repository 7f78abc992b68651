"""Measure the false-positive rate per key, and the detection rate that is lost by controlling it.

python benchmarks/false_positives.py human FILE...   JSON Lines with `text`, or one long text
python benchmarks/false_positives.py cost
"""

import sys
from pathlib import Path

import numpy as np
import torch
from scipy.stats import binom, norm

from harness import OPENINGS
from smoothmark_server.detection.detector import Threshold, TokenDetector
from smoothmark_server.watermarks import Watermark
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.sampling import apply_top_p, create_rng, sample_tokens
from smoothmark_shared.models.vocabulary import Vocabulary
from smoothmark_shared.text_files import TEXT_FIELDS, read_rows

MODEL, RATE, LENGTHS = "openai-community/gpt2", 0.05, (50, 100, 200)
KEYS = (create_rng(0).integers(2**62, size=40) | 1).tolist()
MAX_TEXTS = 160
SCHEMES = {
    **{name: {"watermark": name} for name in ("unigram", "2gram", "3gram", "selfhash", "keyed", "synthid", "gumbel")},
    "transformers selfhash": {"watermark": "transformers", "watermark_config": {"seeding_scheme": "selfhash"}},
    **{name: {"watermark": name} for name in ("transformers", "vllm", "sglang", "kgw", "dipmark", "textseal")},
    "synthid, DeepMind": {"watermark": "synthid", "watermark_config": {"ngram_len": 5, "hash_function": "deepmind"}},
}
COST_SCHEMES = {
    **{name: SCHEMES[name] for name in ("unigram", "2gram", "keyed")},
    "keyed, width 4": {"watermark": "keyed", "watermark_config": {"context_width": 4}},
    "keyed, 4 keys": {"watermark": "keyed", "key_count": 4},
}


def measure_false_positives(vocabulary: Vocabulary, path: Path) -> None:
    is_long = path.suffix != ".jsonl"
    texts = [" ".join(path.read_text().split())] if is_long else [row.text for row in read_rows(path, TEXT_FIELDS)]
    ids = vocabulary.encode_all(texts[:MAX_TEXTS], as_prompt=False)
    max_sampling_rate = binom.isf(0.05 / len(KEYS), len(ids), RATE) / len(ids)
    print(
        f"{path.name}: {len(ids)} texts of {np.mean([len(sequence) for sequence in ids]):.0f} tokens, {len(KEYS)} keys"
    )
    if not is_long:
        print(f"  Flagged by a {RATE:.0%} test: mean and worst key. Sampling error reaches {max_sampling_rate:.1%}")
    for label, settings in SCHEMES.items():
        results = [
            TokenDetector(WatermarkSettings(**settings, key=key).build_watermark(vocabulary)).detect_sequences(ids)
            for key in KEYS
        ]
        z, p = (np.array([[getattr(result, name) for result in row] for row in results]) for name in ("z", "p_value"))
        z_rates, p_value_rates = (z > norm.isf(RATE)).mean(1), (p < RATE).mean(1)
        rates = (
            f"  plain z {z_rates.mean():5.1%} {z_rates.max():5.1%}"
            f"  p_value {p_value_rates.mean():5.1%} {p_value_rates.max():5.1%}"
        )
        # The variance of a key's mean z equals the fraction of n-grams that two texts share.
        correlation = f"  ρ {(z.mean(1) ** 2).mean() - 1 / len(ids):5.2f}"
        print(f"  {label:22} rms z {np.sqrt((z**2).mean()):.2f}{'' if is_long else rates + correlation}", flush=True)


def generate_texts(runner: ModelRunner, prompts: list[list[int]], watermarks: list[Watermark]) -> list[list[int]]:
    """Generate a completion for each prompt with the corresponding watermark, at top-p 0.9."""
    texts, generators = [list(prompt) for prompt in prompts], [create_rng(1, row) for row in range(len(prompts))]
    for _ in range(max(LENGTHS)):
        rows = zip(watermarks, texts, runner.compute_next_logits(texts).split(1), strict=True)
        logits = torch.cat([watermark.mark([ids], row) for watermark, ids, row in rows])
        for ids, token in zip(
            texts, sample_tokens(apply_top_p(logits.softmax(-1), 0.9), generators).tolist(), strict=True
        ):
            ids.append(token)
    return [ids[-max(LENGTHS) :] for ids in texts]


def measure_detection_cost(vocabulary: Vocabulary) -> None:
    runner, prompts = ModelRunner.from_pretrained(MODEL), vocabulary.encode_all(OPENINGS * 2)
    thresholds = {"z > 4": Threshold.from_z(4), "default": Threshold(), "z > 2.33": Threshold.from_z(2.33)}
    thresholds["p < 1%"] = Threshold.from_rate(0.01)
    print(f"{len(prompts)} texts, each under its own key: the fraction flagged at {LENGTHS} tokens")
    for label, settings in COST_SCHEMES.items():
        watermarks = [
            WatermarkSettings(**settings).with_derived_key(row).build_watermark(vocabulary)
            for row in range(len(prompts))
        ]
        pairs = list(
            zip(
                watermarks,
                generate_texts(
                    runner, prompts, [watermark.select_for_request(create_rng(2)) for watermark in watermarks]
                ),
                strict=True,
            )
        )
        mean_z = np.mean([TokenDetector(watermark).detect_sequences([ids])[0].z for watermark, ids in pairs])
        line = f"{label:15} mean z {mean_z:.1f}"
        for name, threshold in thresholds.items():
            results = [
                TokenDetector(watermark, threshold).detect_sequences([ids[:length] for length in LENGTHS])
                for watermark, ids in pairs
            ]
            flagged_fractions = np.mean([[bool(result.watermarked) for result in row] for row in results], 0)
            line += f" | {name}: " + " ".join(f"{fraction:4.0%}" for fraction in flagged_fractions)
        print(line, flush=True)


if __name__ == "__main__":
    if sys.argv[1] == "cost":
        measure_detection_cost(Vocabulary(MODEL))
    for name in sys.argv[2:]:
        measure_false_positives(Vocabulary(MODEL), Path(name))
