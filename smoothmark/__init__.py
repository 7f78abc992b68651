"""A test bench for LLM text watermarks. Each command is a function here, with its flags as keywords."""

from typing import TYPE_CHECKING

from smoothmark_attacker.errors import BudgetExhausted, EndpointChanged, EndpointError, NoRoute
from smoothmark_shared.errors import InputError, SmoothmarkError
from smoothmark_shared.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from smoothmark_attacker.api import Generated, Inferred, Recovered, generate, infer, probe, recover
    from smoothmark_attacker.edits import edit
    from smoothmark_attacker.forgery import forge
    from smoothmark_audit.api import audit, estimate, report
    from smoothmark_audit.planning.endpoint_check import WatermarkNotFound
    from smoothmark_audit.results.model import Results
    from smoothmark_server.detection import TextDetector, Verdict, detect
    from smoothmark_server.guard import GuardPolicy
    from smoothmark_server.guard import guarding as guard
    from smoothmark_server.keys.management import KeyInfo, list_keys, restore_key, retire_key, rotate_key
    from smoothmark_server.serve import running as serve
    from smoothmark_server.watermarks import ExternalWatermark, WatermarkOptions, WatermarkParams
else:
    __getattr__ = create_lazy_getattr(
        {
            "smoothmark_attacker.api": ["Generated", "Inferred", "Recovered", "generate", "infer", "probe", "recover"],
            "smoothmark_attacker.edits": ["edit"],
            "smoothmark_attacker.forgery": ["forge"],
            "smoothmark_audit.api": ["audit", "estimate", "report"],
            "smoothmark_audit.planning.endpoint_check": ["WatermarkNotFound"],
            "smoothmark_audit.results.model": ["Results"],
            "smoothmark_server.detection": ["TextDetector", "Verdict", "detect"],
            "smoothmark_server.guard": ["GuardPolicy"],
            "smoothmark_server.keys.management": ["KeyInfo", "list_keys", "restore_key", "retire_key", "rotate_key"],
            "smoothmark_server.watermarks": ["ExternalWatermark", "WatermarkOptions", "WatermarkParams"],
        },
        guard="smoothmark_server.guard:guarding",
        serve="smoothmark_server.serve:running",
    )

__all__ = [
    "BudgetExhausted",
    "EndpointChanged",
    "EndpointError",
    "ExternalWatermark",
    "Generated",
    "GuardPolicy",
    "Inferred",
    "InputError",
    "KeyInfo",
    "NoRoute",
    "Recovered",
    "Results",
    "SmoothmarkError",
    "TextDetector",
    "Verdict",
    "WatermarkNotFound",
    "WatermarkOptions",
    "WatermarkParams",
    "audit",
    "detect",
    "edit",
    "estimate",
    "forge",
    "generate",
    "guard",
    "infer",
    "list_keys",
    "probe",
    "recover",
    "report",
    "restore_key",
    "retire_key",
    "rotate_key",
    "serve",
]


def __dir__() -> list[str]:
    return __all__
