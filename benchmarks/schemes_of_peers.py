"""Short names for ten third-party schemes, each with its project's default configuration."""

from typing import Any

SYNTHID_KEYS = [7919 * layer % 1009 for layer in range(1, 31)]
SCHEMES: dict[str, dict[str, Any]] = {
    "hf-lefthash": {"watermark": "transformers"},
    "hf-selfhash": {"watermark": "transformers", "watermark_config": {"seeding_scheme": "selfhash"}},
    "hf-synthid": {"watermark": "synthid", "watermark_config": {"ngram_len": 5, "keys": SYNTHID_KEYS}},
    "vllm-dual": {"watermark": "vllm", "watermark_config": {"algorithm": "dual_key_gumbel"}},
} | {name: {"watermark": name} for name in ("vllm", "sglang", "kgw", "sweet", "ewd", "dipmark")}


def get_scheme_settings(name: str, key: int) -> dict[str, Any]:
    """Return the audit settings for a third-party or built-in scheme. SynthID's keys are in its configuration."""
    settings = SCHEMES.get(name, {"watermark": name})
    return settings if "keys" in settings.get("watermark_config", ()) else settings | {"key": key}
