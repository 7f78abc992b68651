"""The watermark settings that `serve`, `detect` and `audit` share."""

import difflib
import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, field_validator, model_validator

from smoothmark_server.watermarks import WATERMARKS, make_watermark
from smoothmark_server.watermarks.external.loading import is_class_reference
from smoothmark_server.watermarks.options import WatermarkOptions
from smoothmark_server.watermarks.variants import Variant
from smoothmark_shared import defaults
from smoothmark_shared.errors import InputError, validate_model
from smoothmark_shared.settings import Settings

if TYPE_CHECKING:
    from smoothmark_server.watermarks import Watermark
    from smoothmark_shared.models.vocabulary import Vocabulary

MAX_CONFIG_BYTES = 1 << 16
MAX_KEY_COUNT = 64
POSSIBLE_SECRET = re.compile(r"[{\[:=]|^\W*\d+\W*$|\d{4}|0[xX]|[0-9a-fA-F]{8}")


class WatermarkSettings(Settings):
    watermark: str = Field(
        defaults.WATERMARK,
        description=f"One of {', '.join(WATERMARKS.names)}, or your own as FILE.py:CLASS or MODULE:CLASS.",
    )
    watermark_config: dict[str, Any] = Field(
        default_factory=dict,
        repr=False,
        description="The scheme's own settings, as its project writes them: inline JSON, or a JSON file.",
    )
    key: int | None = Field(
        None,
        repr=False,
        description="The watermark key, a 64-bit integer. It is never stored. Default: the one in the key file.",
        json_schema_extra={"envvar": "SMOOTHMARK_KEY"},
    )
    gamma: float = Field(defaults.GAMMA, gt=0, lt=1, description="The green fraction of the vocabulary.")
    delta: float = Field(defaults.DELTA, ge=0, le=50, description="The bias that is added to green logits.")
    key_count: int = Field(
        1, ge=1, le=MAX_KEY_COUNT, description="Against forgery: watermark each reply with one of this many keys."
    )

    @field_validator("key")
    @classmethod
    def _check_key_range(cls, key: int | None) -> int | None:
        """A validator, unlike a field constraint, also applies to a subclass that redeclares `key`."""
        if key is not None and not -(2**63) <= key < 2**64:
            raise ValueError("must fit a 64-bit integer")
        return key

    @model_validator(mode="before")
    @classmethod
    def _merge_config(cls, values: Any) -> Any:
        """Load and validate `watermark_config`, and copy its gamma and delta to the fields of those names."""
        if not isinstance(values, dict):
            return values
        check_watermark_name(scheme := values.get("watermark", defaults.WATERMARK))
        config = _read_config(values.get("watermark_config"))
        config = config and _get_options_class(scheme, config).normalize_config(config)
        values = values | {"watermark_config": config}
        if not config and ("gamma" in values or "watermark" not in values or scheme not in WATERMARKS):
            return values
        options = _validate_options(scheme, config)
        common_values = options.get_common_values()
        for name, value in common_values.items():
            if values.get(name) is not None and not _is_same_number(values[name], value):
                raise InputError(
                    f"{name} and watermark_config's {options.field_aliases[name]} differ: give one of them"
                )
        common_values.pop("key", None)
        scheme_defaults = {"gamma": options.default_gamma} if options.default_gamma != defaults.GAMMA else {}
        return scheme_defaults | values | common_values

    @property
    def options(self) -> WatermarkOptions:
        return _validate_options(self.watermark, self.watermark_config)

    @property
    def has_key(self) -> bool:
        return self.provided_key is not None

    def to_public_json(self) -> dict[str, Any]:
        """Return the watermark settings without the key or any other secret field."""
        config = {name: value for name, value in self.watermark_config.items() if not self.options.is_secret(name)}
        return self.model_dump(include=set(WatermarkSettings.model_fields) - {"key"}) | {"watermark_config": config}

    def format_description(self) -> str:
        """Return a description without secrets, such as "2gram, γ 0.25"."""
        from smoothmark_server.watermarks import GreenListWatermark

        options = self.options
        non_default_options = options.model_dump(exclude_defaults=True, exclude=set(options.field_aliases.values()))
        public_options = [
            f"{name} {value}" for name, value in non_default_options.items() if not options.is_secret(name)
        ]
        has_gamma = issubclass(WATERMARKS.load_class(self.watermark), GreenListWatermark)
        keys = [f"{self.key_count} keys"] * (self.key_count > 1)
        return ", ".join([self.watermark, *[f"γ {self.gamma:g}"] * has_gamma, *public_options, *keys])

    def with_derived_key(self, secret: int) -> Self:
        """Return a copy whose key is derived from `secret`, or `self` if a key is provided."""
        from smoothmark_server.watermarks.primitives.keyed_functions import derive_key

        return self if self.has_key else self.model_copy(update={"key": derive_key(secret, "study")})

    def with_variant(self, variant: Variant) -> Self:
        """Return a copy whose `watermark_config` selects `variant`."""
        return self.model_copy(update={"watermark_config": self.watermark_config | variant.config})

    def build_watermark(self, vocabulary: "Vocabulary", fallback_key: int | None = None) -> "Watermark":
        """Instantiate the watermark for `vocabulary`. `fallback_key` is used if the settings provide no key."""
        from smoothmark_server.watermarks import WatermarkParams
        from smoothmark_server.watermarks.multi_key import MultiKeyWatermark
        from smoothmark_server.watermarks.primitives.keyed_functions import derive_key

        options, key = self.options, self.provided_key if self.has_key else fallback_key
        if key is None and self.watermark != "none":
            raise InputError(
                f"the watermark {self.watermark!r} needs a key: pass --key, or put it in the configuration"
            )
        vocab_size = options.vocab_size or options.get_default_vocab_size(vocabulary)
        values: dict[str, Any] = {
            "gamma": self.gamma,
            "delta": self.delta,
            "key": key or 0,
        } | options.get_common_values()
        params = WatermarkParams(vocab_size, **values, options=options, vocabulary=vocabulary)
        if self.key_count == 1 or self.watermark == "none":
            return make_watermark(self.watermark, params)
        key_field = options.field_aliases.get("key")
        if secret_fields := [name for name in self.watermark_config if options.is_secret(name) and name != key_field]:
            raise InputError(f"key_count derives its keys from one, so it cannot be used with {secret_fields[0]}")
        params = replace(params, options=options.model_copy(update={key_field: None} if key_field else {}))
        keys = [derive_key(params.key, f"key {index}") for index in range(self.key_count)]
        return MultiKeyWatermark(params, [make_watermark(self.watermark, replace(params, key=key)) for key in keys])

    @property
    def provided_key(self) -> int | None:
        """The key from the `key` field or from `watermark_config`, if either has one."""
        if not self.watermark_config:
            return self.key
        options = self.options
        # A third-party configuration without a key implies its project's default key.
        return options.get_common_values().get("key", options.default_key if self.key is None else self.key)


def _is_same_number(provided: Any, expected: int | float) -> bool:
    """`provided` is not validated yet, so it can be a string from the command line or the environment."""
    try:
        return bool((type(expected)(provided) if isinstance(provided, str) else provided) == expected)
    except ValueError:
        return False


def check_watermark_name(name: Any) -> None:
    """Reject a configuration or a key in place of a name, before an error message can quote it."""
    if name in WATERMARKS or (isinstance(name, str) and is_class_reference(name)):
        return
    if not isinstance(name, str) or POSSIBLE_SECRET.search(name):
        raise InputError(
            f"unknown watermark: choose from {', '.join(WATERMARKS.names)}, or give FILE.py:CLASS. "
            "A scheme's settings belong in --watermark-config, and a key in --key"
        )


def check_config_argument(value: str) -> None:
    """Raise InputError if `value` is a fragment of inline JSON. A path is not read, since it can be a pipe."""
    if re.search(r"[{\[:]", value) and not os.path.exists(os.path.expanduser(value)):  # noqa: PTH110, PTH111 (pathlib raises for a long name)
        try:
            _read_config(value)
        except InputError as error:
            raise InputError(f"{error}. Enclose inline JSON in single quotes") from None


def _get_options_class(watermark: str, config: dict[str, Any]) -> type[WatermarkOptions]:
    return WATERMARKS.load_class(watermark).select_class(config).Options


def _validate_options(watermark: str, config: dict[str, Any]) -> WatermarkOptions:
    options_class = _get_options_class(watermark, config)
    for name in config:
        if name not in options_class.model_fields and options_class.model_config.get("extra") != "allow":
            close_matches = difflib.get_close_matches(str(name), options_class.model_fields, 1)
            advice = (
                f"did you mean {close_matches[0]}?"
                if close_matches
                else f"its fields are {', '.join(options_class.model_fields)}"
            )
            raise InputError(f"watermark_config: {watermark} has no field {name!r}: {advice}")
    try:
        return validate_model(options_class, config)
    except InputError as error:
        raise InputError(f"watermark_config: {error}") from None


def _read_config(source: Any) -> dict[str, Any]:
    """Parse inline JSON, a JSON file or a dict. No error message quotes `source`, because it can contain a key."""
    if isinstance(source, str | Path):
        try:
            if str(source).lstrip().startswith(("{", "[")):
                content = str(source).encode(errors="replace")
            else:
                with Path(source).expanduser().open("rb") as file:
                    content = file.read(MAX_CONFIG_BYTES + 1)
            if len(content) > MAX_CONFIG_BYTES:
                raise InputError(f"watermark_config is longer than {MAX_CONFIG_BYTES:,} bytes")
            source = json.loads(content)
        except OSError as error:
            raise InputError(f"watermark_config is neither inline JSON nor a readable file: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"watermark_config is not valid JSON: {error}") from None
    if not isinstance(source, dict | None):
        raise InputError("watermark_config must be a JSON object")
    # transformers nests the configuration inside generation_config.json.
    return _read_config(source["watermarking_config"]) if source and "watermarking_config" in source else source or {}
