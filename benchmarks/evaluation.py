"""Time a sweep's evaluation beside the same work in MarkLLM, in one run.

python benchmarks/evaluation.py MARKLLM_CHECKOUT [--texts 50] [--markllm-texts N] [--schemes KGW DIP] [--strengths 3]

Both sides generate each text once, share an unwatermarked baseline per temperature, compute perplexity, and detect at
each length and after each edit. Only smoothmark also tests human text, computes intervals and writes a report.

MarkLLM's pipelines would regenerate the texts for each edit, so its methods are called directly. Both sides use
smoothmark's edits, since MarkLLM's need WordNet. Its methods take one text at a time, so its time is proportional to
the text count: `--markllm-texts` gives it fewer texts, and scales their time.

SynthID and DIP are only in MarkLLM's repository, and its SynthID imports scikit-learn. Its EXP stands for Gumbel
sampling, because its EXPGumbel needs 40 GB for gpt2's vocabulary.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoTokenizer

import smoothmark
from harness import OPENINGS, load_transformers_model
from smoothmark_attacker.edits import edit
from smoothmark_audit.aggregation.assembler import LENGTHS

EDITS, EDIT_RATES = ("delete", "swap", "replace", "typos"), (0.1, 0.3, 0.5)
DELTAS, TEMPERATURES = (2.0, 1.0, 4.0), (1.0, 0.7, 0.85)


class Scheme(NamedTuple):
    algorithm: str  # MarkLLM's name.
    watermark: str  # smoothmark's name.
    overrides: dict[str, Any]  # Of MarkLLM's default configuration.


SCHEMES = {
    "KGW": Scheme("KGW", "kgw", {}),
    "KGW-2": Scheme("KGW", "kgw", {"prefix_length": 2, "f_scheme": "additive"}),
    "Unigram": Scheme("Unigram", "unigram", {}),
    "SynthID": Scheme("SynthID", "synthid", {}),
    "DIP": Scheme("DIP", "dipmark", {}),
    "EXP": Scheme("EXP", "gumbel", {}),
}


def list_settings(options: argparse.Namespace) -> list[tuple[str, dict[str, Any], float]]:
    """Return each setting's scheme name, configuration and temperature. A scheme without δ is swept by temperature."""
    settings = []
    for name, index in product(options.schemes, range(options.strengths)):
        config = json.loads((options.checkout / f"config/{SCHEMES[name].algorithm}.json").read_text())
        config |= SCHEMES[name].overrides | ({"delta": DELTAS[index]} if "delta" in config else {})
        settings.append((name, config, 1.0 if "delta" in config else TEMPERATURES[index]))
    return settings


def read_clocks() -> np.ndarray:
    """Return the wall time, and the CPU time of this process and its finished children."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


def time_smoothmark(options: argparse.Namespace, directory: Path) -> np.ndarray:
    study = {"target": options.model, "reference": "none", "texts": options.texts, "max_tokens": options.tokens}
    study |= {"sources": ["watermarked"], "edits": EDITS, "edit_rates": EDIT_RATES, "opt_outs": False, "workers": 2}
    study |= {"repeated_requests": 0, "kl_positions": 0, "perplexity_only": True, "measure_meaning": False}
    study["settings"] = [
        {"name": f"{name} {index}", "watermark": SCHEMES[name].watermark, "temperature": temperature}
        | ({} if name == "EXP" else {"watermark_config": config})
        for index, (name, config, temperature) in enumerate(list_settings(options))
    ]
    start = read_clocks()
    results = smoothmark.audit(study, out=directory / "out", cells=directory / "cells")
    assert all(setting.control and setting.control.texts == options.texts for setting in results.settings)
    return read_clocks() - start


@torch.inference_mode()
def time_markllm(options: argparse.Namespace, directory: Path) -> np.ndarray:
    """Return the seconds for `options.texts` texts. Loading the model and the watermarks is not scaled."""
    sys.path[0] = str(options.checkout)  # This file would shadow MarkLLM's package `evaluation`.
    from utils.transformers_config import TransformersConfig
    from watermark.auto_watermark import AutoWatermark

    start, text_seconds, baselines = read_clocks(), np.zeros(2), {}
    model, tokenizer = load_transformers_model(options.model), AutoTokenizer.from_pretrained(options.model)
    prompts = list(islice(cycle(OPENINGS), options.markllm_texts or options.texts))
    lengths = [length for length in LENGTHS if length < options.tokens] + [options.tokens]
    sampling = {"do_sample": True, "top_p": 0.9, "top_k": 0, "pad_token_id": tokenizer.eos_token_id}
    sampling |= {"max_new_tokens": options.tokens, "min_new_tokens": options.tokens}

    def generate_completions(generate_text: Callable[[str], str]) -> list[str]:
        texts = list(map(generate_text, prompts))
        for text in texts:  # The forward pass of its PPLCalculator, whose module needs sacrebleu.
            ids = tokenizer(text, return_tensors="pt").input_ids
            model(ids, labels=ids).loss.exp()
        return [text.removeprefix(prompt) for text, prompt in zip(texts, prompts, strict=True)]

    for name, config, temperature in list_settings(options):
        (path := directory / "config.json").write_text(json.dumps(config | {"sequence_length": options.tokens}))
        transformers_config = TransformersConfig(model, tokenizer, device="cpu", temperature=temperature, **sampling)
        # EXP reads this attribute instead of the keyword, and SynthID applies both.
        transformers_config.temperature = temperature if name == "EXP" else 1.0
        watermark = AutoWatermark.load(SCHEMES[name].algorithm, str(path), transformers_config)
        setting_start = read_clocks()
        if temperature not in baselines:
            baselines[temperature] = generate_completions(watermark.generate_unwatermarked_text)
        texts = generate_completions(watermark.generate_watermarked_text)
        encoded = tokenizer(texts + baselines[temperature]).input_ids
        prefixes = [tokenizer.decode(ids[:length]) for ids in encoded for length in lengths]
        edited = [text for kind, rate in product(EDITS, EDIT_RATES) for text in edit(texts, kind, rate=rate)]
        for text in prefixes + edited:
            watermark.detect_watermark(text)
        text_seconds += (seconds := read_clocks() - setting_start)
        print(f"MarkLLM, {name}: {seconds[0]:.1f} s for {len(prompts)} texts", file=sys.stderr, flush=True)
    return read_clocks() - start + text_seconds * (options.texts / len(prompts) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path, help="A clone of https://github.com/THU-BPM/MarkLLM.")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--texts", type=int, default=50)
    parser.add_argument("--markllm-texts", type=int)
    parser.add_argument("--tokens", type=int, default=150)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--strengths", type=int, choices=(1, 2, 3), default=3)
    options, timings = parser.parse_args(), []
    if "SynthID" in options.schemes and not find_spec("sklearn"):
        parser.error("MarkLLM's SynthID imports scikit-learn: install it, or omit SynthID from --schemes")
    options.checkout = options.checkout.resolve()
    edit(["some words"], "replace")  # Neither side is timed for the download of the edit's model.
    scaling_note = f", scaled from {options.markllm_texts} of {options.texts} texts" if options.markllm_texts else ""
    for name, time_study in (("smoothmark", time_smoothmark), (f"MarkLLM{scaling_note}", time_markllm)):
        with tempfile.TemporaryDirectory() as directory:
            timings.append(seconds := time_study(options, Path(directory)))
        print(f"{name}: {seconds[0]:.0f} s ({seconds[1]:.0f} s of CPU)", flush=True)
    wall_ratio, cpu_ratio = timings[1] / timings[0]
    print(f"MarkLLM takes {wall_ratio:.1f} times as long, and {cpu_ratio:.1f} times the CPU time")


if __name__ == "__main__":
    main()
