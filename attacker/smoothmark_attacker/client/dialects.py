"""The differences between each server implementation's API and OpenAI's."""

from typing import ClassVar

from smoothmark_attacker.client.transport import JsonBody

TOKEN_ID_FIELDS = {"return_tokens_as_token_ids": True}
# Without these fields, the server applies the model's generation config.
NO_TRUNCATION_FIELDS = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
NEUTRAL_SAMPLING_FIELDS = {"temperature": 1, "top_p": 1, "presence_penalty": 0, "frequency_penalty": 0}
CONTINUATION_FIELDS = {"continue_final_message": True, "add_generation_prompt": False}
VLLM_OPT_OUT: JsonBody = {"watermarking": False}
SGLANG_OPT_OUT: JsonBody = {"watermark": {"enabled": False}}


class Dialect:
    """The defaults for an unrecognized server. Requests ask for token ids unless the server rejects that field."""

    name = "other"
    owners: ClassVar[tuple[str, ...]] = ()  # Values of `owned_by` in the response to /models.
    extensions: ClassVar[JsonBody] = TOKEN_ID_FIELDS  # Non-OpenAI fields that every request includes.
    # The fields that continue a final assistant message, or None if that is unsupported.
    continuation_fields: ClassVar[JsonBody | None] = CONTINUATION_FIELDS
    max_prompts = 64  # The maximum number of prompts per request.
    max_logprobs: int | None = None  # A client-side limit, for a server that has none.
    max_logprob_token_ids = 0  # The maximum length of `logprob_token_ids`.
    # Servers that reject token ids as a prompt return logprobs only through the chat API.
    accepts_token_ids = True
    accepts_logit_bias = True
    packs_logprobs = False
    retry_temperature = 1.0  # The temperature of a retry after the sampled token suppressed the logprobs.
    # Request fields that may disable the watermark.
    opt_out_fields: ClassVar[tuple[JsonBody, ...]] = (VLLM_OPT_OUT, SGLANG_OPT_OUT)
    # Whether a request's prompts share one seed, so that duplicate prompts get identical samples.
    shares_seed = False

    @classmethod
    def matches_model_card(cls, card: JsonBody) -> bool:
        """Return whether `card`, an entry in the response to /models, comes from this server implementation."""
        return card.get("owned_by") in cls.owners

    def transform_body(self, body: JsonBody) -> JsonBody:
        return body


class SmoothmarkDialect(Dialect):
    name, owners = "smoothmark", ("smoothmark",)
    packs_logprobs = True


class OpenAIDialect(Dialect):
    """OpenAI rejects unknown fields. Its reasoning models also reject `max_tokens` and neutral sampling fields."""

    name, owners = "openai", ("openai", "openai-internal", "system")
    extensions: ClassVar[JsonBody] = {}
    continuation_fields, opt_out_fields = None, ()

    def transform_body(self, body: JsonBody) -> JsonBody:
        field_aliases = {"max_tokens": "max_completion_tokens"} if "messages" in body else {}
        return {field_aliases.get(name, name): value for name, value in remove_neutral_fields(body).items()}


class VllmDialect(Dialect):
    """Requests to vLLM omit the seed.

    All prompts of a request share one seed, so their samples would not be independent. The CPU build's engine also
    crashes when a seeded prompt is split between two batches, which other clients' traffic can cause at any size.
    """

    name, owners = "vllm", ("vllm",)
    extensions: ClassVar[JsonBody] = TOKEN_ID_FIELDS | NO_TRUNCATION_FIELDS
    max_logprob_token_ids, opt_out_fields = 128, (VLLM_OPT_OUT,)

    def transform_body(self, body: JsonBody) -> JsonBody:
        return {name: value for name, value in body.items() if name != "seed"}


class SglangDialect(Dialect):
    """SGLang returns the id of the sampled token, but only the strings of the top-K tokens."""

    name, owners = "sglang", ("sglang",)
    extensions: ClassVar[JsonBody] = {"return_token_ids": True} | NO_TRUNCATION_FIELDS
    max_logprobs = 128  # SGLang decodes each entry in the process that serves all clients.
    shares_seed, opt_out_fields = True, (SGLANG_OPT_OUT,)


class LlamaServerDialect(Dialect):
    """llama-server truncates unless `samplers` is set, and only post-sampling probabilities include the bias."""

    name, owners = "llama-server", ("llamacpp",)
    extensions: ClassVar[JsonBody] = {"post_sampling_probs": True, "samplers": ["temperature"]}
    max_prompts, opt_out_fields = 1, ()

    def transform_body(self, body: JsonBody) -> JsonBody:
        top_p_fields = {"samplers": ["temperature", "top_p"], "post_sampling_probs": False}
        return body | top_p_fields if body["top_p"] < 1 and "samplers" in body else body


class OllamaDialect(Dialect):
    """Ollama ignores `logit_bias`, always samples from the top 40, and continues a final assistant message."""

    name = "ollama"
    extensions: ClassVar[JsonBody] = {}
    continuation_fields: ClassVar[JsonBody | None] = {}
    max_prompts, accepts_token_ids, accepts_logit_bias, opt_out_fields = 1, False, False, ()
    # Ollama computes logprobs before it applies the temperature, so this changes only the sampled token.
    retry_temperature = 100.0

    @classmethod
    def matches_model_card(cls, card: JsonBody) -> bool:
        """Ollama's model ids have the form [namespace/]model:tag, and `owned_by` is the namespace."""
        owner = card.get("owned_by")
        return ":" in card["id"] and (owner == "library" or f"{owner}/" in card["id"])


class TgiDialect(Dialect):
    """TGI rejects `top_p: 1`, and converts a presence penalty of 0 to a repetition penalty of 2."""

    name = "tgi"
    extensions: ClassVar[JsonBody] = {}
    continuation_fields: ClassVar[JsonBody | None] = {}
    max_prompts, accepts_token_ids, accepts_logit_bias, opt_out_fields = 1, False, False, ()

    @classmethod
    def matches_model_card(cls, card: JsonBody) -> bool:
        return card.get("owned_by") == card["id"]

    def transform_body(self, body: JsonBody) -> JsonBody:
        return remove_neutral_fields(body)


DIALECTS = {
    dialect_class.name: dialect_class
    for dialect_class in (
        SmoothmarkDialect,
        OpenAIDialect,
        VllmDialect,
        SglangDialect,
        LlamaServerDialect,
        TgiDialect,
        OllamaDialect,
        Dialect,
    )
}


def detect_dialect(card: JsonBody, name: str) -> Dialect:
    """Return the dialect called `name`. If `name` is "auto", infer the dialect from the model `card`."""
    matching_classes = (dialect_class for dialect_class in DIALECTS.values() if dialect_class.matches_model_card(card))
    return (DIALECTS.get(name) or next(matching_classes, Dialect))()


def remove_neutral_fields(body: JsonBody) -> JsonBody:
    return {
        name: value
        for name, value in body.items()
        if name not in NEUTRAL_SAMPLING_FIELDS or value != NEUTRAL_SAMPLING_FIELDS[name]
    }
