"""Scheme-specific settings, which `--watermark-config` provides."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from smoothmark_shared import defaults
from smoothmark_shared.settings import Settings

if TYPE_CHECKING:
    from smoothmark_shared.models.vocabulary import Vocabulary

MAX_VOCAB_SIZE = 1 << 24
MAX_CONTEXT_WIDTH = 64  # SGLang's limit, which is the largest of any supported project

# A float is rejected, because it has lost digits. A decimal string is accepted, because TOML integers have 63 bits.
KeyInteger = Annotated[
    int,
    Field(ge=-(2**63), lt=2**64, strict=True),
    BeforeValidator(lambda key: int(key) if isinstance(key, str) and key.isdecimal() else key),
]
Gamma = Annotated[float, Field(gt=0, lt=1)]
Delta = Annotated[float, Field(ge=0, le=50)]
ContextWidth = Annotated[int, Field(ge=1, le=MAX_CONTEXT_WIDTH)]


def reject_unsupported(*names: str) -> BeforeValidator:
    """Return a validator whose error quotes the value if it is one of `names`. Any other value can be a key."""

    def check_value(value: Any) -> Any:
        if value in names:
            raise ValueError(f"{value} is not supported")
        return value

    return BeforeValidator(check_value)


class WatermarkOptions(Settings):
    """Subclass it to add fields. A field with `repr=False`, or with "key" or "secret" in its name, is secret."""

    # Maps "key", "gamma" and "delta" to the scheme's field names. A value in such a field sets the common setting.
    field_aliases: ClassVar[dict[str, str]] = {}
    default_gamma: ClassVar[float] = defaults.GAMMA
    # The key that the scheme's project uses if its configuration has none.
    default_key: ClassVar[int | None] = None

    vocab_size: int | None = Field(None, ge=2, le=MAX_VOCAB_SIZE, description="Default: the model's.")
    generator_device: str = Field(
        "cpu", pattern=r"^(cpu|cuda(:\d+)?)$", description="The device that generated the text: cpu or cuda."
    )
    generator_threads: int = Field(
        270_336,
        ge=256,
        le=2**31,
        multiple_of=256,
        description="That GPU's multiprocessors × threads per multiprocessor.",
    )

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Translate a project's other spellings into this class's fields. It must accept its own result."""
        return config

    @classmethod
    def is_secret(cls, name: str) -> bool:
        field = cls.model_fields.get(name)
        return field is None or not field.repr or "key" in name or "secret" in name

    def get_default_vocab_size(self, vocabulary: "Vocabulary") -> int:
        return vocabulary.size

    def get_common_values(self) -> dict[str, Any]:
        """Return the values of key, gamma and delta that these options set."""
        values = {name: getattr(self, alias) for name, alias in self.field_aliases.items()}
        return {name: value for name, value in values.items() if value is not None}


class GreenListOptions(WatermarkOptions):
    z_threshold: float = 4.0  # the reference detector's threshold


class MarkLLMOptions(GreenListOptions):
    """The fields that MarkLLM's green-list configurations share."""

    field_aliases: ClassVar = {"key": "hash_key", "gamma": "gamma", "delta": "delta"}

    gamma: Gamma | None = None
    delta: Delta | None = None
    hash_key: KeyInteger | None = Field(None, repr=False)

    def get_default_vocab_size(self, vocabulary: "Vocabulary") -> int:
        return vocabulary.tokenizer_size


class UnigramOptions(MarkLLMOptions):
    algorithm_name: Literal["Unigram"] | None = None  # set only in MarkLLM's configuration

    def get_default_vocab_size(self, vocabulary: "Vocabulary") -> int:
        return super().get_default_vocab_size(vocabulary) if self.algorithm_name else vocabulary.size
