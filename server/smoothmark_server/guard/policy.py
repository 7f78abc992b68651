"""The guard's policy and its TOML file."""

import tomllib
from copy import copy
from pathlib import Path
from typing import Annotated, Any, Self

import tomli_w
from pydantic import Field

from smoothmark_server.policy import RequestRules
from smoothmark_shared.errors import InputError, validate_model
from smoothmark_shared.storage import FORMAT_VERSION, check_version, write_atomically
from smoothmark_shared.text_files import read_text

RouteSpec = Annotated[str, Field(pattern=r"^[A-Z]+ /[\w./-]*$")]


def _override_default(field_name: str, default: object) -> Any:
    """Return a copy of a `RequestRules` field with another default."""
    field = copy(RequestRules.model_fields[field_name])
    field.default = default
    return field


class GuardPolicy(RequestRules):
    """The defaults refuse known opt-outs, logprobs and bias, but not every attack: see docs/hardening.md."""

    max_logit_bias: int = _override_default("max_logit_bias", 0)
    no_continue: bool = _override_default("no_continue", True)
    no_token_prompts: bool = _override_default("no_token_prompts", True)
    min_temperature: float = _override_default("min_temperature", 0.5)
    min_top_p: float = _override_default("min_top_p", 0.5)
    min_top_k: int = _override_default("min_top_k", 5)
    max_min_p: float = _override_default("max_min_p", 0.2)
    min_repetition_penalty: float = Field(1, ge=0, le=1, description="Refuse a lower repetition_penalty.")
    # SGLang stops watermarking after 4,096 contexts of a completion.
    max_forced_tokens: int = Field(2048, ge=0, description="The maximum min_tokens, or max_tokens with ignore_eos.")
    allow_logprobs: bool = Field(False, description="Allow up to max_logprobs logprobs.")
    allow_fields: tuple[str, ...] = Field(
        (), description="Unknown fields to forward unchecked, by name or dotted path."
    )
    allow_routes: tuple[RouteSpec, ...] = Field(
        (), description='Routes checked only for opt-outs: "POST /v1/embeddings".'
    )
    throttle: float = Field(0, ge=0, description="Prompts per second for a client after an alarm; 0 for no limit.")
    max_body_bytes: int = Field(8 << 20, ge=1, description="The maximum size of a request body.")

    @property
    def offers_logprobs(self) -> bool:
        return self.allow_logprobs

    @classmethod
    def from_server_rules(cls, rules: RequestRules) -> Self:
        """Return the policy that enforces the subset of a server's defenses that a guard can."""
        return cls(**rules.model_dump(include=set(RequestRules.model_fields)), allow_logprobs=rules.offers_logprobs)

    @classmethod
    def from_file(cls, path: Path | str) -> Self:
        """Read a TOML file. Settings that it omits keep their defaults."""
        try:
            document = tomllib.loads(read_text(Path(path)))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}") from error
        values = {name.lower().replace("-", "_"): value for name, value in document.items()}
        if len(values) < len(document):
            raise InputError(f"{path} specifies a setting twice, in different spellings")
        check_version(values.pop("format_version", FORMAT_VERSION), Path(path))
        try:
            return validate_model(cls, values)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def to_toml(self) -> str:
        """Serialize every setting with its description, so that the file is unaffected if a default changes."""
        fields = type(self).model_fields
        settings = (f"# {fields[name].description}\n{tomli_w.dumps({name: value})}" for name, value in self)
        return f"format_version = {FORMAT_VERSION}\n" + "".join(settings)

    def write_file(self, path: Path | str) -> None:
        write_atomically(Path(path), self.to_toml().encode())
