"""Measures how much of a multi-bit watermark's message a text still carries."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from smoothmark_server.detection.detector import MIN_SCORED_TOKENS
from smoothmark_server.watermarks import ExternalWatermark, Watermark
from smoothmark_server.watermarks.external.messages import (
    Message,
    compute_bit_accuracy,
    normalize_message,
    read_message,
)
from smoothmark_shared.models.vocabulary import Vocabulary

MIN_CONSENSUS_ACCURACY = 0.75  # Below this, the control's texts are taken to carry different messages.


class MessageScorer:
    def __init__(self, watermark: Watermark, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._schemes = [
            scheme
            for scheme in watermark.key_watermarks
            if isinstance(scheme, ExternalWatermark) and scheme.has_decoder
        ]
        self._declared = normalize_message(getattr(self._schemes[0], "message", None)) if self._schemes else None
        self._messages: dict[str, Message] = {}

    def score_edit(self, original: str, edited: str) -> float | None:
        """Compare with the scheme's `message`, or without one with the message decoded from `original`."""
        expected = self._decode_text(original) if self._declared is None else self._declared
        return compute_bit_accuracy(expected, self._decode_text(edited))

    def score_texts(self, texts: Sequence[str], control_texts: Sequence[str]) -> list[float | None]:
        """Compare with the scheme's `message`, or without one with the message on which `control_texts` agree."""
        expected = self._find_consensus(control_texts) if self._declared is None else self._declared
        return [compute_bit_accuracy(expected, self._decode_text(text)) for text in texts]

    def _find_consensus(self, texts: Sequence[str]) -> Message:
        messages = [message for message in map(self._decode_text, texts) if message is not None]
        if len(messages) < 2:
            return None
        consensus = Counter(messages).most_common(1)[0][0]
        if bit_strings := [message for message in messages if isinstance(message, str)]:
            consensus = "".join(Counter(bits).most_common(1)[0][0] for bits in zip(*bit_strings, strict=False))
        accuracy = fmean(compute_bit_accuracy(consensus, message) or 0 for message in messages)
        return consensus if accuracy >= MIN_CONSENSUS_ACCURACY else None

    def _decode_text(self, text: str) -> Message:
        """Decode under the key with the smallest p-value. A text that is too short to test has no message."""
        if self._schemes and text not in self._messages:
            token_ids = self._vocabulary.encode(text, as_prompt=False)
            if len(token_ids) >= MIN_SCORED_TOKENS:
                best_scheme = min(self._schemes, key=lambda scheme: scheme.get_p_value(token_ids))
                self._messages[text] = read_message(best_scheme, token_ids)
        return self._messages.get(text)
