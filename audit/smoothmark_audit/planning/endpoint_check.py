"""Checks that a running endpoint's watermark is detected. Otherwise every attack would appear to succeed."""

import math
from collections.abc import Sequence
from contextlib import suppress

from smoothmark_audit import models
from smoothmark_audit.planning.keys import with_watermark
from smoothmark_audit.results.metrics import SourceResult
from smoothmark_audit.results.verdicts import has_signal
from smoothmark_audit.scenario import Scenario
from smoothmark_audit.scoring import intervals
from smoothmark_audit.scoring.text_scorer import TextScorer
from smoothmark_server.detection.detector import TokenDetector
from smoothmark_server.detection.recorded_watermarks import build_variant_targets
from smoothmark_server.keys.registration import load_stored_watermarks
from smoothmark_shared.errors import InputError, SmoothmarkError
from smoothmark_shared.progress import console

MAX_STORED_WATERMARKS = 8  # How many of the key file's watermarks, newest first, are tested for the error message.
MIN_VARIANT_Z_GAIN = 3.0  # A less likely variant is selected only if the combined z of the texts is this much higher.


class WatermarkNotFound(SmoothmarkError):
    """The endpoint's texts do not carry the configured watermark."""


def select_variant(scenario: Scenario, texts: Sequence[str]) -> Scenario:
    """Return `scenario` with the variant of its watermark that `texts` carry, or unchanged if that is the default."""
    vocabulary = models.load_target_vocabulary(scenario)
    if len(models.load_watermark(scenario).key_watermarks[0].list_variants()) < 2:
        return scenario
    targets, sequences = build_variant_targets(scenario, vocabulary), vocabulary.encode_all(texts, as_prompt=False)
    selected, selected_z = targets[0], 0.0
    for target in targets:
        text_z = TokenDetector(target.watermark).compute_null_z(sequences)
        if (z := sum(text_z) / math.sqrt(len(text_z) or 1)) > selected_z + MIN_VARIANT_Z_GAIN:
            selected, selected_z = target, z
    if not (selected.variant and selected_z):
        return scenario
    description = selected.variant.format_description()
    console.print(f"The endpoint's texts match the variant with {description}.")
    if selected is targets[0]:
        return scenario
    name = ", ".join(filter(None, (scenario.name, description)))
    return scenario.with_variant(selected.variant).model_copy(update={"name": name})


def build_not_found_error(
    scenario: Scenario, control: SourceResult, texts: Sequence[str], server: str | None
) -> WatermarkNotFound:
    flagged, watermark = control.intervals.get("ppr"), models.load_watermark(scenario)
    if not texts:
        return WatermarkNotFound(f"the endpoint wrote no text, so nothing was attacked: {control.reason}")
    detection_summary = (
        f"flagged {flagged.count} of {flagged.n} texts" if flagged else "had only texts too short to judge"
    )
    causes = [
        *(
            f"the texts carry another watermark in your key file ({description})"
            for description in _list_matching_watermarks(scenario, texts)
        ),
        "the key is not the server's (--key, SMOOTHMARK_KEY or --watermark-config)",
        "the scheme or its settings differ (--watermark, --gamma, --watermark-config)",
        f"the tokenizer or its vocabulary size of {watermark.params.vocab_size:,} differs (--tokenizer, vocab_size)",
        "the server is not watermarking" + (": SGLang needs default_enabled" if server == "sglang" else ""),
        "the texts are too short or too predictable (--max-tokens, --prompts, --temperature)",
    ]
    return WatermarkNotFound(
        f"the detector does not find the endpoint's watermark, so nothing was attacked: looking for "
        f"{scenario.format_description()}, it {detection_summary}. "
        f"Likely causes: {'; '.join(causes)}. {watermark.caveat or ''}".strip()
    )


def _list_matching_watermarks(scenario: Scenario, texts: Sequence[str]) -> list[str]:
    descriptions = []
    for stored_watermark in load_stored_watermarks()[:MAX_STORED_WATERMARKS]:
        with suppress(InputError):  # The stored watermark's model may no longer exist.
            scores = TextScorer(with_watermark(scenario, stored_watermark)).score_texts(texts)
            flagged = intervals.estimate_proportion([score.flagged for score in scores if score.flagged is not None])
            z = intervals.estimate_mean([score.detector_z for score in scores if score.detector_z is not None])
            if has_signal(flagged, z):
                descriptions.append(stored_watermark.format_description())
    return descriptions
