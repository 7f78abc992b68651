"""The goal and requirements that a method declares, so that no other code has to identify it by name."""

from enum import Flag, StrEnum, auto


class Goal(StrEnum):
    REMOVE = "remove"  # The target model's text, without the watermark.
    FORGE = "forge"  # Other text, with the watermark.
    EDIT = "edit"  # A modified watermarked text.
    CONTROL = "control"  # No attack: a text for comparison.


class Need(Flag):
    """Endpoint capabilities that a method requires. Every flag implies an endpoint."""

    NOTHING = 0
    ENDPOINT = auto()
    CONTINUATION = auto()  # A completion can be built token by token.
    LOGPROBS = auto()
    BIAS = auto()
    WHOLE_DISTRIBUTIONS = auto()  # Full-vocabulary logprobs from any extractor, at a cost that the user expects.
