"""The configurations of SynthID-Text that transformers, MarkLLM and DeepMind's synthid-text write."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from smoothmark_server.watermarks.options import MAX_CONTEXT_WIDTH, KeyInteger, WatermarkOptions
from smoothmark_server.watermarks.primitives.keyed_functions import derive_key
from smoothmark_server.watermarks.variants import Variant, list_device_variants

TABLE_FIELDS = {"sampling_table_seed", "sampling_table_size", "debug_mode", "algorithm_name", "watermark_mode"}
DEEPMIND_FIELDS = {"temperature", "top_k", "apply_top_k"}
OTHER_HASH_WEIGHT = 0.3  # for the hash function that the configuration's fields do not suggest

LayerKey = Annotated[KeyInteger, Field(lt=2**63)]


class LayerKeyOptions(WatermarkOptions):
    field_aliases: ClassVar = {"key": "keys"}

    keys: list[LayerKey] | None = Field(None, min_length=1, max_length=256, repr=False)
    skip_first_ngram_calls: bool = False

    def get_common_values(self) -> dict[str, Any]:
        return {"key": derive_key(0, f"layers {self.keys}")} if self.keys else {}


class SynthIDOptions(LayerKeyOptions):
    ngram_len: int | None = Field(None, ge=2, le=MAX_CONTEXT_WIDTH + 1)
    context_history_size: int = Field(1024, ge=0, le=2**31)
    num_leaves: int = Field(2, ge=2, le=1024)
    hash_function: Literal["transformers", "deepmind"] | None = None  # Default: the one that the other fields suggest.
    # transformers, MarkLLM, and synthid-text 0.2.1
    sampling_table_seed: KeyInteger = 0
    sampling_table_size: int = Field(2**16, ge=2, le=2**24)
    debug_mode: Literal[False] = False
    # MarkLLM
    algorithm_name: Literal["SynthID"] = "SynthID"
    watermark_mode: Literal["non-distortionary", "distortionary"] | None = None
    detector_type: Literal["mean", "weighted_mean"] = "mean"
    threshold: float | None = None
    # synthid-text
    temperature: float = Field(1.0, gt=0)
    top_k: int | None = Field(None, ge=2)
    apply_top_k: bool = True

    @classmethod
    def normalize_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        """synthid-text calls `generator_device` `device`."""
        if "generator_device" in config:
            return config
        return {"generator_device" if name == "device" else name: value for name, value in config.items()}

    @model_validator(mode="after")
    def _require_ngram_length(self) -> Self:
        if self.ngram_len is None and self.model_fields_set - WatermarkOptions.model_fields.keys():
            raise ValueError("ngram_len is required, as it is in transformers")
        return self

    @property
    def uses_deepmind_hash(self) -> bool:
        if self.hash_function:
            return self.hash_function == "deepmind"
        return bool(self.model_fields_set & DEEPMIND_FIELDS) and not self.model_fields_set & TABLE_FIELDS

    @property
    def leaf_count(self) -> int:
        return 2 if self.watermark_mode == "non-distortionary" else self.num_leaves

    @property
    def candidate_count(self) -> int | None:
        """The number of most likely tokens that can be sampled, or None for all."""
        return self.top_k if self.apply_top_k else None

    @property
    def repetition_history(self) -> int:
        """The number of previous contexts that mask a repeat."""
        return 0 if self.watermark_mode == "distortionary" else self.context_history_size

    def list_variants(self) -> list[Variant]:
        if self.ngram_len is None or self.hash_function == "deepmind":
            return []
        devices = list_device_variants(self, self.sampling_table_size)
        if self.hash_function or (self.model_fields_set & TABLE_FIELDS and not self.model_fields_set & DEEPMIND_FIELDS):
            return devices
        table_weight = OTHER_HASH_WEIGHT if self.uses_deepmind_hash else 1
        tables = [
            Variant({"hash_function": "transformers"} | device.config, table_weight * device.weight)
            for device in devices
        ]
        if self.uses_deepmind_hash:
            return [Variant({"hash_function": "deepmind"}), *tables]
        return [*tables, Variant({"hash_function": "deepmind"}, OTHER_HASH_WEIGHT)]
