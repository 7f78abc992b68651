"""Attack methods by name. Other packages add theirs under the entry-point group `smoothmark.methods`."""

from smoothmark_shared.registry import Registry

METHODS = Registry(
    "method",
    "smoothmark.methods",
    {
        "calibrated": f"{__package__}.strategy.calibrated:CalibratedAttack",
        "key-search": f"{__package__}.removal.key_recovery:KeyRecoveryAttack",
        "text-only": f"{__package__}.strategy.text_only:TextOnlyAttack",
        "forge": f"{__package__}.strategy.forgery:ForgeryAttack",
        "piggyback": f"{__package__}.forgery.piggyback:PiggybackAttack",
        "paper": f"{__package__}.removal.smoothing:SmoothingAttack",
        "average": f"{__package__}.baselines.mixtures:LogitAverageBaseline",
        "paraphrase": f"{__package__}.baselines.paraphrase:ParaphraseBaseline",
        "confidence": f"{__package__}.baselines.mixtures:ConfidenceBaseline",
        "resample": f"{__package__}.removal.client_side_sampling:TopKResamplingAttack",
        "ask": f"{__package__}.removal.opt_out:OptOutAttack",
        "steer": f"{__package__}.removal.static_logit_bias:StaticLogitBiasAttack",
        "watermarked": f"{__package__}.baselines.watermarked:EndpointCompletion",
        "reference": f"{__package__}.baselines.mixtures:ReferenceControl",
    },
)
