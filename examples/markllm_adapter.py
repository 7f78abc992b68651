"""An adapter for one of MarkLLM's algorithms and its JSON configuration, which also holds the key.

    smoothmark audit --watermark examples/markllm_adapter.py:MarkLLM --watermark-config KGW.json

It uses the package `markllm` if that is installed, and otherwise a checkout of the repository on PYTHONPATH, which has
more algorithms. The p-value is MarkLLM's own or the normal tail of its z, both of which count repeated n-grams.
"""

import contextlib
import copy
import hashlib
import importlib
import importlib.util
import io
import json
import math
import tempfile
from collections.abc import Callable
from functools import cache, partial
from itertools import count
from typing import Any, ClassVar
from unittest import mock

import numpy as np
import torch
from pydantic import ConfigDict
from scipy.stats import norm
from transformers import AutoModelForCausalLM, AutoTokenizer

from smoothmark import ExternalWatermark, InputError, WatermarkOptions, WatermarkParams

# What the `score` of each algorithm's `detect_watermark` is.
SCORE_TYPES = {
    **dict.fromkeys(["KGW", "Unigram", "SWEET", "EWD", "UPV", "DIP", "MorphMark"], "z"),
    **dict.fromkeys(["EXP", "EXPEdit"], "p"),
    **dict.fromkeys(["TextSeal", "TextSeal2"], "-log10 p"),
    "SynthID": "mean g",
}
WITHOUT_MODEL = {"KGW", "Unigram", "UPV", "DIP", "EXP", "EXPEdit", "SynthID"}  # Their detectors need no weights.
SAMPLING_ALGORITHMS = {"EXP", "EXPEdit"}  # These have a generation loop in place of a logits processor.
REQUIRED_VALUES = {"UPV": ("detect_mode", "key"), "SynthID": ("detector_type", "mean")}  # Other modes give no p-value.


@cache
def load_model(name: str, revision: str | None) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, revision=revision).eval()


def import_markllm(module: str) -> Any:
    try:
        return importlib.import_module(f"markllm.{module}" if importlib.util.find_spec("markllm") else module)
    except ModuleNotFoundError as error:
        raise InputError(f"{error}: run `pip install --no-deps markllm`, or put its checkout on PYTHONPATH") from None


class MarkLLM(ExternalWatermark):
    class Options(WatermarkOptions):
        model_config = ConfigDict(extra="allow")  # Undeclared fields are secret, so no report or key file has them.
        field_aliases: ClassVar = {"key": "hash_key"}

        algorithm_name: str = ""

        def get_common_values(self) -> dict[str, Any]:
            """Declare the configuration's key, so that none is generated. A digest stands for a list of keys."""
            if not (fields := self.model_extra):
                return {}
            digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).digest()
            return {"key": fields.get("hash_key", fields.get("key", int.from_bytes(digest[:8])))}

    def __init__(self, params: WatermarkParams) -> None:
        super().__init__(params)
        self.name, config = self.options.algorithm_name, self.options.model_dump(exclude_unset=True)
        if self.name not in SCORE_TYPES:
            raise InputError(f"--watermark-config must be MarkLLM's JSON for one of {', '.join(SCORE_TYPES)}")
        if (required := REQUIRED_VALUES.get(self.name)) and config.get(required[0]) != required[1]:
            raise InputError(f'{self.name} gives a p-value only with "{required[0]}": "{required[1]}"')
        self.marks_last = self.name in SAMPLING_ALGORITHMS
        self.min_p_value = 1 / (config["n_runs"] + 1) if "n_runs" in config else 0
        self.tokenizer = AutoTokenizer.from_pretrained(params.vocabulary.name, revision=params.vocabulary.revision)
        model = None if self.name in WITHOUT_MODEL else load_model(params.vocabulary.name, params.vocabulary.revision)
        transformers_config = import_markllm("utils.transformers_config").TransformersConfig(
            model, self.tokenizer, params.vocab_size, "cpu"
        )
        transformers_config.temperature = 1.0  # The server applies the request's, and SynthID would add its own.
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(config, file)
            file.flush()
            load = import_markllm("watermark.auto_watermark").AutoWatermark.load
            # UPV's published weights were saved from a GPU, and MarkLLM loads them without a `map_location`.
            with mock.patch("torch.load", partial(torch.load, map_location="cpu")):
                self.algorithm = load(self.name, file.name, transformers_config)
        self.initial_processor = None if self.marks_last else self.copy_state(self.algorithm.logits_processor)

    def copy_state(self, value: Any) -> Any:
        """Copy an object of the algorithm, without its configuration and model, which are not modified."""
        config = self.algorithm.config
        return copy.deepcopy(
            value, {id(shared): shared for shared in (config, config.generation_model, self.tokenizer)}
        )

    def create_logits_processor(self, rng: np.random.Generator) -> Callable[..., torch.Tensor]:
        if self.name == "EXP":
            return partial(self.sample_exp, self.copy_state(self.algorithm.utils))
        if self.name == "EXPEdit":
            return partial(self.sample_exp_edit, count(rng.integers(self.algorithm.config.pseudo_length)))
        processor = self.copy_state(self.initial_processor)  # MarkLLM keeps the history of a reply in its processor.

        def process_logits(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            with torch.random.fork_rng(devices=[]):  # Some processors draw from torch's global generator.
                torch.default_generator.manual_seed(int(rng.integers(2**63)))
                return processor(input_ids, scores)

        return process_logits

    def sample_exp(self, utils: Any, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        utils.seed_rng(input_ids[0])
        return self.select_token(scores, torch.rand(self.params.vocab_size, generator=utils.rng))

    def sample_exp_edit(self, positions: count, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        key_sequence = self.algorithm.utils.xi
        return self.select_token(scores, key_sequence[next(positions) % len(key_sequence)])

    def select_token(self, scores: torch.Tensor, uniforms: torch.Tensor) -> torch.Tensor:
        token_id = self.algorithm.utils.exp_sampling(scores[:, : len(uniforms)].softmax(-1), uniforms[None])
        return torch.full_like(scores, -torch.inf).scatter(-1, token_id.reshape(1, 1), 0)

    def compute_p_value(self, token_ids: list[int]) -> float:
        text = self.tokenizer.decode(token_ids)
        # The permutation test prints each round.
        with contextlib.redirect_stdout(io.StringIO()) if self.min_p_value else contextlib.nullcontext():
            score = float(self.algorithm.detect_watermark(text)["score"])
        match SCORE_TYPES[self.name]:
            case "z":
                return norm.sf(score)
            case "-log10 p":
                return 10**-score
            case "mean g":  # Each distinct context contributes one Bernoulli(0.5) value per key.
                ids, config = self.tokenizer.encode(text, add_special_tokens=False), self.algorithm.config
                width = config.ngram_len - 1
                context_count = len({tuple(ids[start : start + width]) for start in range(len(ids) - width)})
                return norm.sf((score - 0.5) * 2 * math.sqrt(context_count * len(config.keys)))
        return min(score, 1.0)
