"""The settings of `smoothmark guard`."""

from pathlib import Path
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from smoothmark_shared import defaults
from smoothmark_shared.settings import Settings

ENVIRONMENT_PREFIX = "SMOOTHMARK_GUARD"  # Distinct from the server's prefix, because both have a host and a port.


class GuardSettings(Settings):
    upstream: str = Field(description="The server to guard, such as http://127.0.0.1:8000.")
    policy: Path | None = Field(
        None, description="A TOML file. The default refuses opt-outs, logprobs and bias, but not every attack."
    )
    watch_only: bool = Field(False, description="Refuse no request, and only raise alarms.")
    host: str = Field(defaults.HOST, description="The upstream, not the guard, checks API keys.")
    port: int = Field(defaults.PORT + 1, ge=0, le=65_535, description="0 selects a free port.")
    metrics_key: str | None = Field(
        None, repr=False, min_length=1, description="The bearer token for /metrics, required on a non-loopback host."
    )
    shutdown_seconds: int = Field(300, ge=0, description="How long SIGTERM waits for requests in flight.")

    @field_validator("upstream")
    @classmethod
    def _normalize_upstream(cls, url: str) -> str:
        """Validate the URL and remove a trailing /v1, which request paths already include."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must have the form http://HOST:PORT")
        if parts.username or parts.password or parts.query or parts.fragment:
            raise ValueError("must not contain credentials or a query; each client's API key is forwarded")
        return url.rstrip("/").removesuffix("/v1")
