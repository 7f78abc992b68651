"""The registry of watermark schemes. Plug-ins register under the entry-point group `smoothmark.watermarks`."""

from typing import TYPE_CHECKING

from smoothmark_server.watermarks.options import WatermarkOptions
from smoothmark_shared.lazy import create_lazy_getattr
from smoothmark_shared.registry import Registry

if TYPE_CHECKING:
    from smoothmark_server.watermarks.base import Watermark, WatermarkParams
    from smoothmark_server.watermarks.external.watermark import ExternalWatermark
    from smoothmark_server.watermarks.green_list import GreenListWatermark, ProcessorWatermark
else:
    __getattr__ = create_lazy_getattr(
        {
            f"{__name__}.base": ["Watermark", "WatermarkParams"],
            f"{__name__}.external.watermark": ["ExternalWatermark"],
            f"{__name__}.green_list": ["GreenListWatermark", "ProcessorWatermark"],
        }
    )

__all__ = [
    "WATERMARKS",
    "ExternalWatermark",
    "GreenListWatermark",
    "ProcessorWatermark",
    "Watermark",
    "WatermarkOptions",
    "WatermarkParams",
    "make_watermark",
]

WATERMARKS = Registry(
    "watermark",
    "smoothmark.watermarks",
    {
        "none": f"{__name__}.base:Watermark",
        "unigram": f"{__name__}.unigram:Unigram",
        "2gram": f"{__name__}.ngram:TwoGram",
        "3gram": f"{__name__}.ngram:ThreeGram",
        "selfhash": f"{__name__}.ngram:SelfHash",
        "keyed": f"{__name__}.keyed:KeyedGreenList",
        "synthid": f"{__name__}.synthid:SynthID",
        "gumbel": f"{__name__}.gumbel:Gumbel",
        "transformers": f"{__name__}.third_party.transformers:TransformersWatermark",
        "vllm": f"{__name__}.third_party.vllm:VllmWatermark",
        "sglang": f"{__name__}.third_party.sglang:SglangWatermark",
        "textseal": f"{__name__}.third_party.textseal:TextSeal",
        "kgw": f"{__name__}.third_party.markllm:KGW",
        "sweet": f"{__name__}.third_party.markllm:Sweet",
        "ewd": f"{__name__}.third_party.markllm:EWD",
        "dipmark": f"{__name__}.third_party.dipmark:DiPmark",
    },
)


def make_watermark(name: str, params: "WatermarkParams") -> "Watermark":
    """Instantiate the scheme `name`. Raise InputError for a plug-in whose detector fails validation."""
    from smoothmark_server.watermarks.external.watermark import ExternalWatermark, create_external_scheme
    from smoothmark_server.watermarks.validation import validate_plugin

    field_names = params.options.model_fields_set if params.options else ()
    scheme_class = WATERMARKS.load_class(name).select_class(field_names)
    is_external = issubclass(scheme_class, ExternalWatermark)
    watermark = create_external_scheme(scheme_class, params) if is_external else scheme_class(params)
    validate_plugin(watermark, name)
    return watermark
