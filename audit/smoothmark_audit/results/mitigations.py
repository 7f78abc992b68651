"""How to apply each change on each server. The flags are those of vLLM 0.33 and SGLang 0.5.23."""

from typing import Literal

ServerChange = Literal["opt-outs", "key", "context", "logprobs", "continuation", "keys"]

SMOOTHMARK = "smoothmark"
_BY_GUARD = "The advised policy refuses them, if clients can reach only the guard."
_REFUSES_CONTINUATION = "refuses prompts of token ids and prefilled chat replies. That only raises the cost."

# The entry under None applies to any other server.
_MITIGATIONS: dict[ServerChange, dict[str | None, str]] = {
    "opt-outs": {
        SMOOTHMARK: "The advised command watermarks every token, and sets floors on sampling.",
        "vllm": f"vLLM has no setting that forbids these. {_BY_GUARD}",
        "sglang": 'Add "default_enabled": true and "enforce_all": true to your --watermark-config. '
        "The advised policy refuses the rest, if clients can reach only the guard.",
        None: _BY_GUARD,
    },
    "key": {
        SMOOTHMARK: "The advised command serves the keyed scheme, which uses the whole key, under a random key.",
        "vllm": 'vLLM\'s own watermark uses all 64 bits. Give its --watermark-config a random "key", '
        "such as Python's secrets.randbits(63).",
        "sglang": 'SGLang\'s own watermark uses all 64 bits. Give its --watermark-config a random "key", '
        "such as Python's secrets.token_hex(8).",
        None: "On your server, take a random key and a scheme that uses all of it, such as smoothmark's keyed.",
    },
    "context": {
        SMOOTHMARK: "The advised command hashes two tokens, which is harder to learn and slightly weaker to edits.",
        "vllm": "vLLM's own watermark, which --watermark-config turns on, hashes four tokens.",
        "sglang": "SGLang's own watermark, which --enable-watermark turns on, hashes four tokens.",
        None: "On your server, choose a scheme that hashes two or more previous tokens.",
    },
    "logprobs": {
        SMOOTHMARK: "The advised command refuses them.",
        "vllm": f"vLLM's --max-logprobs 0 leaves the sampled token's logprob and logit_bias. {_BY_GUARD}",
        "sglang": f"We found no SGLang setting for either. {_BY_GUARD}",
        "llama-server": f"We found no llama-server flag for either, and its own routes give them too. {_BY_GUARD}",
        None: _BY_GUARD,
    },
    "continuation": {
        SMOOTHMARK: f"The advised command {_REFUSES_CONTINUATION}",
        None: f"The advised policy {_REFUSES_CONTINUATION}",
    },
    "keys": {
        SMOOTHMARK: "The advised command uses one of several keys for each reply, so a forger's lists disagree.",
        "vllm": 'Raise "context_width" in --watermark-config, and change the key from time to time.',
        "sglang": 'Raise "context_window" in --watermark-config, and change the key from time to time.',
        None: "On your server, hash more previous tokens, and change the key from time to time.",
    },
}


def get_mitigation(change: ServerChange, server: str | None) -> str:
    return _MITIGATIONS[change].get(server) or _MITIGATIONS[change][None]
