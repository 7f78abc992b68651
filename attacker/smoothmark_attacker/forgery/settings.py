"""The settings of `forge`."""

from pathlib import Path

from pydantic import Field

from smoothmark_attacker.settings import AttackSettings

DEFAULT_MAX_QUERIES = 20_000


class ForgerySettings(AttackSettings):
    method: str = Field("forge", description="forge, or piggyback to change a few words in the endpoint's own text.")
    max_queries: int | None = Field(
        None,
        ge=0,
        description=f"The query budget of a run, including its resumptions. Default: about {DEFAULT_MAX_QUERIES:,}.",
    )
    inference: Path | None = Field(None, description="The --out of an earlier `generate --method key-search`.")
