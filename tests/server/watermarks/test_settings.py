import json

import numpy as np
import pytest
from pydantic import Field
from transformers import SynthIDTextWatermarkLogitsProcessor, WatermarkLogitsProcessor

from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.watermarks import (
    WATERMARKS,
    GreenListWatermark,
    ProcessorWatermark,
    Watermark,
    WatermarkOptions,
    WatermarkParams,
)
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared.errors import InputError, validate_model
from support import load_vocabulary

pytestmark = pytest.mark.quick
SECRET = 7770001234567
CONFIGS_WITH_KEYS = [
    ("transformers", {"hashing_key": SECRET, "bias": 1.5}),
    ("synthid", {"keys": [SECRET, 3], "ngram_len": 4}),
    ("vllm", {"key": SECRET, "context_width": 2}),
    ("sglang", {"key": str(SECRET), "key_b": f"0x{SECRET}", "context_window": 2, "max_probability": None}),
    ("unigram", {"algorithm_name": "Unigram", "hash_key": SECRET, "gamma": 0.3, "delta": 2.0, "z_threshold": 4.0}),
    ("kgw", {"hash_key": str(SECRET), "f_scheme": "min"}),
    ("dipmark", {"key": SECRET, "alpha": 0.4}),
]


def create_settings(watermark, config=None, **overrides):
    return validate_model(WatermarkSettings, {"watermark": watermark, "watermark_config": config, **overrides})


@pytest.mark.parametrize(("scheme", "config"), CONFIGS_WITH_KEYS, ids=dict(CONFIGS_WITH_KEYS))
def test_config_key_is_used_and_absent_from_public_values(tiny, scheme, config):
    settings = create_settings(scheme, config)
    watermark = settings.build_watermark(load_vocabulary(tiny), fallback_key=1)
    assert settings.has_key
    assert settings.with_derived_key(5) == settings == WatermarkSettings(**settings.model_dump())
    assert watermark.params.key == settings.provided_key != 1
    public_values = (
        settings,
        settings.to_public_json(),
        settings.format_description(),
        settings.options,
        watermark.params,
        watermark.list_weaknesses(),
    )
    assert str(SECRET) not in repr(public_values)
    assert WatermarkSettings(**settings.to_public_json()).to_public_json() == settings.to_public_json()


@pytest.mark.parametrize(
    ("scheme", "config", "cause"),
    [
        ("transformers", {"hashing_kye": SECRET}, "no field 'hashing_kye': did you mean hashing_key"),
        ("2gram", {"context_width": SECRET}, "no field 'context_width': its fields are vocab_size"),
        ("kgw", {"algorithm_name": "SWEET"}, "algorithm_name: Input should be 'KGW'"),
        ("sglang", {"key": SECRET}, "key: SGLang's key is a string"),
        ("sglang", {"key_b": f"{SECRET}z"}, "key_b: SGLang's key is a string"),
        ("vllm", {"key": -SECRET}, "key: Input should be greater"),
        ("vllm", {"key": SECRET**2}, "key: Input should be less"),
        ("vllm", {"key": float(SECRET)}, "key: Input should be a valid integer"),
        ("vllm", {"generator_device": "tpu"}, "generator_device"),
        ("synthid", {"keys": [SECRET]}, "ngram_len is required"),
        ("vllm", f'{{"key": {SECRET},}}', "not valid JSON"),
        ("vllm", f"key={SECRET}", "neither inline JSON nor a readable file"),
        ("vllm", f"[{SECRET}]", "must be a JSON object"),
        ("vllm", "[" * 60_000, "not valid JSON"),
        ("vllm", "/dev/zero", "longer than"),
        ("vlm", {"key": SECRET}, "unknown watermark 'vlm'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_config_error_names_field_and_omits_key(scheme, config, cause):
    with pytest.raises(InputError, match=cause) as error_info:
        create_settings(scheme, config)
    assert str(SECRET) not in str(error_info.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_inline_file_and_generation_config_are_equivalent(tmp_path, encoding):
    config, path = {"hashing_key": 2**64 - 1, "greenlist_ratio": 0.4, "bias": 3}, tmp_path / "config.json"
    expected = create_settings("transformers", config)
    assert (expected.gamma, expected.delta, expected.format_description()) == (0.4, 3, "transformers, γ 0.4")
    assert create_settings("transformers", f" {json.dumps(config)}") == expected
    for document in (config, {"do_sample": True, "watermarking_config": config}):
        path.write_text(json.dumps(document, indent=2), encoding)
        assert create_settings("transformers", str(path)) == create_settings("transformers", path) == expected


def test_omitted_config_field_uses_project_default_unless_flag_is_set():
    from_config = create_settings("transformers", {"bias": 2.5})
    assert (from_config.gamma, from_config.provided_key) == (0.25, 15485863)
    with_flags = create_settings("transformers", {"bias": 2.5}, gamma=0.5, key=9)
    assert (with_flags.gamma, with_flags.provided_key) == (0.5, 9)
    assert not create_settings("transformers").has_key
    for other in ({"key": 2}, {"delta": 1.0}):
        with pytest.raises(InputError, match="differ"):
            create_settings("transformers", {"hashing_key": 1, "bias": 3}, **other)


def test_derived_key_is_deterministic_and_missing_key_is_an_error(tiny):
    keyless = create_settings("vllm")
    assert keyless.with_derived_key(1).key == keyless.with_derived_key(1).key != keyless.with_derived_key(2).key
    with pytest.raises(InputError, match="needs a key"):
        keyless.build_watermark(load_vocabulary(tiny))
    with pytest.raises(InputError, match="cannot be used with key_b"):
        create_settings("sglang", {"key": "1", "key_b": "2"}, key_count=2).build_watermark(load_vocabulary(tiny))


def test_key_count_derives_distinct_keys_from_config_key(tiny):
    watermark = create_settings("synthid", {"keys": [1, 2], "ngram_len": 2}, key_count=2).build_watermark(
        load_vocabulary(tiny)
    )
    first, second = (keyed.score_texts([np.arange(50)]) for keyed in watermark.key_watermarks)
    assert (first != second).any()


class PeriodicListOptions(WatermarkOptions):
    period: int = 2
    salt: int = Field(0, repr=False)


class PeriodicList(GreenListWatermark):
    Options = PeriodicListOptions

    def green_list(self, context):
        return (np.arange(self.params.vocab_size) + self.options.salt) % self.options.period == 0


class ByPosition(Watermark):
    """Its detector scores a whole text, and weights tokens with the model."""

    null_mean = null_std = 0.5

    def score_texts(self, texts):
        return np.concatenate([(ids + np.arange(len(ids))) % 2 for ids in texts])

    def weigh(self, ids):
        return self.model.compute_last_logits(ids.tolist(), len(ids)).softmax(-1).amax(-1).numpy()


class OverconfidentByPosition(ByPosition):
    null_std = 0.25


class WrappedSynthID(ProcessorWatermark):
    def __init__(self, params):
        super().__init__(params, SynthIDTextWatermarkLogitsProcessor(5, list(range(30)), 2**16, 0, 1024, "cpu"), 4)


class LeftHash(ProcessorWatermark):
    def __init__(self, params, width=1):
        processor = WatermarkLogitsProcessor(params.vocab_size, "cpu", params.gamma, params.delta, params.key)
        super().__init__(params, processor, width)


class TooWide(LeftHash):
    def __init__(self, params):
        super().__init__(params, 3)


@pytest.fixture
def load_plug_in(monkeypatch, tiny):
    def build_plug_in(scheme_class, config=None, **overrides):
        monkeypatch.setattr(WATERMARKS, "load_class", lambda name: scheme_class)
        return create_settings("mine", config, key=SECRET, **overrides).build_watermark(load_vocabulary(tiny))

    return build_plug_in


def test_plug_in_supports_typed_options_and_model_based_weights(load_plug_in):
    config = '{"period": 4, "salt": 1}'
    assert load_plug_in(PeriodicList, config, gamma=0.25).green_list(())[:4].tolist() == [False, False, False, True]
    assert create_settings("mine", config).to_public_json()["watermark_config"] == {"period": 4}
    (detection,) = TokenDetector(load_plug_in(ByPosition)).detect_sequences([range(1, 100)])
    assert detection.watermarked
    assert detection.z < 99**0.5, "unequal weights must reduce the effective sample size"
    assert load_plug_in(LeftHash).context_width == 1


@pytest.mark.parametrize(
    ("scheme_class", "config", "cause"),
    [
        (WrappedSynthID, None, "random n-grams give z"),
        (PeriodicList, {"period": 5}, "random n-grams give z"),
        (OverconfidentByPosition, None, "times `null_std`"),
        (TooWide, None, "would count twice"),
    ],
)
def test_plug_in_with_invalid_null_distribution_is_rejected(load_plug_in, scheme_class, config, cause):
    with pytest.raises(InputError, match=f"'mine' is refused.*{cause}"):
        load_plug_in(scheme_class, config)


def test_token_detector_validates_plug_in():
    with pytest.raises(InputError, match="'WrappedSynthID' is refused"):
        TokenDetector(WrappedSynthID(WatermarkParams(400, SECRET)))
