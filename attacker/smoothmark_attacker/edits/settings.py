"""Edits by name, and their options. Other packages add theirs under the entry-point group `smoothmark.edits`."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from smoothmark_shared.registry import Registry
from smoothmark_shared.settings import DeviceSettings, Settings

SMALL_PARAPHRASER, LARGE_PARAPHRASER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
API_KEY_VARIABLE = "SMOOTHMARK_PARAPHRASER_API_KEY"
EDITS = Registry(
    "edit",
    "smoothmark.edits",
    {
        "delete": f"{__package__}.words:DeleteEdit",
        "swap": f"{__package__}.words:SwapEdit",
        "replace": f"{__package__}.synonyms:SynonymEdit",
        "typos": f"{__package__}.characters:TypoEdit",
        "homoglyphs": f"{__package__}.characters:HomoglyphEdit",
        "invisible": f"{__package__}.characters:InvisibleCharacterEdit",
        "truncate": f"{__package__}.words:TruncateEdit",
        "paste": f"{__package__}.paste:PasteEdit",
        "plain": f"{__package__}.markdown:PlainEdit",
        "paraphrase": f"{__package__}.paraphrase:ParaphraseEdit",
        "rewrite": f"{__package__}.rewrite:RewriteEdit",
        "translate": f"{__package__}.paraphrase:TranslateEdit",
    },
)


class EditSettings(Settings):
    edit: str = Field(description=f"One of {', '.join(EDITS.names)}.")
    rate: float | None = Field(None, ge=0, le=1, description="The fraction of the text to change. Default: the edit's.")
    seed: int = Field(0, description="The random seed.")


class PasteOptions(Settings):
    human_texts: Path | None = Field(None, description="For paste: the text around it. Default: Python's manual.")


class ParaphraseOptions(DeviceSettings):
    paraphraser: str = LARGE_PARAPHRASER
    paraphraser_url: str | None = Field(
        None, description=f"An OpenAI-style server, ending in /v1, to use instead. Its key is {API_KEY_VARIABLE}."
    )


class RewriteOptions(ParaphraseOptions):
    paraphraser: str = SMALL_PARAPHRASER
    context_width: int = Field(4, ge=0, le=16, description="For rewrite: the most consecutive tokens to leave intact.")


class TranslateOptions(ParaphraseOptions):
    pivot_language: Literal["Spanish", "French", "German", "Chinese"] = Field(
        "Spanish", description="For translate: the intermediate language."
    )


class BuiltInOptions(TranslateOptions, RewriteOptions, PasteOptions, EditSettings):
    """All options that have a dedicated CLI flag."""

    paraphraser: str = Field(
        default_factory=str,
        description=f"A chat model, or its name at --paraphraser-url. Default: {SMALL_PARAPHRASER} for rewrite, and "
        f"{LARGE_PARAPHRASER} for paraphrase and translate.",
    )
