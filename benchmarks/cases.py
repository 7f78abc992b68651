"""Parsing of a CASE argument: a watermark name, audit settings and model pair names, separated by commas."""

import tomllib
from typing import Any

from harness import SMALL_SMOL, SMOL

MODEL_PAIRS: dict[str, dict[str, Any]] = {
    "small": {"target": "openai-community/gpt2"},
    "smol": {"target": SMOL, "reference": SMALL_SMOL, "chat": True, "prompts": "questions"},
    "large": {
        "target": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "reference": SMALL_SMOL,
        "chat": True,
        "prompts": "questions",
    },
    "pythia": {"target": "EleutherAI/pythia-160m", "reference": "EleutherAI/pythia-70m"},
}


def parse_case(case: str) -> tuple[str, dict[str, Any]]:
    """Return the watermark name and the audit settings."""
    watermark, *parts = case.split(",")
    models = next((MODEL_PAIRS[part] for part in parts if part in MODEL_PAIRS), {})
    return watermark, models | tomllib.loads("\n".join(part for part in parts if part not in MODEL_PAIRS))
