"""The settings of `smoothmark serve`."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from smoothmark_server.policy import ApiPolicy
from smoothmark_server.transport.addresses import is_loopback
from smoothmark_server.watermarks.settings import WatermarkSettings
from smoothmark_shared import defaults
from smoothmark_shared.settings import DeviceSettings

API_KEY_PATTERN = re.compile(
    r"(?P<secret>[^,\s]+)(?:,rate=(?=[0.]*[1-9])(?P<rate>\d+\.?\d*|\.\d+)|,quota=(?P<quota>\d+))*"
)


class ServerSettings(DeviceSettings, ApiPolicy, WatermarkSettings):
    model: str = Field(defaults.TARGET, description="The target model: a hub name or a directory.")
    revision: str | None = Field(None, min_length=1, description="The hub model's commit, tag or branch.")
    host: str = Field(defaults.HOST, description="A non-loopback address requires --api-key.")
    port: int = Field(defaults.PORT, ge=0, le=65_535, description="0 selects a free port.")
    api_keys: tuple[str, ...] = Field(
        (),
        repr=False,
        description="KEY or KEY,rate=10,quota=5000. Repeat for more keys.",
        json_schema_extra={"flag": "api_key"},
    )
    admin_key: str | None = Field(None, repr=False, min_length=1, description="Enables POST /admin/detect.")
    guard: bool = Field(False, description="Run behind the guard. SMOOTHMARK_GUARD_POLICY can name its policy.")
    seed: int | None = Field(None, description="Seeds requests that have no seed.")
    cache_mb: int | None = Field(
        None,
        ge=1,
        description="The KV cache size. Default: 24,576 tokens within 3.5 GiB, or half of a GPU's free memory.",
    )
    max_body_bytes: int = Field(2 << 20, ge=1, description="The maximum size of a request body.")
    max_batch: int = Field(256, ge=1, description="The maximum of prompts times n in a request.")
    max_n: int = Field(16, ge=1, description="The maximum number of choices for one prompt.")
    max_running: int = Field(64, ge=1, description="The maximum number of sequences in a decoding batch.")
    max_queue: int = Field(1024, ge=1, description="The maximum number of running and waiting sequences.")
    shutdown_seconds: int = Field(300, ge=0, description="How long SIGTERM waits for requests in flight.")

    @property
    def checkpoint_name(self) -> str:
        """The model with its revision. The key file records it, so that a detector loads the same tokenizer."""
        return f"{self.model}@{self.revision}" if self.revision else self.model

    @field_validator("api_keys")
    @classmethod
    def _validate_api_keys(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if not all(API_KEY_PATTERN.fullmatch(key) for key in keys):
            raise ValueError("an API key must have the form KEY or KEY,rate=10,quota=5000")
        if len({key.split(",")[0] for key in keys}) < len(keys):
            raise ValueError("an API key is given twice")
        return keys

    @model_validator(mode="after")
    def _validate_access(self) -> Self:
        if not self.api_keys and not is_loopback(self.host):
            raise ValueError(f"host {self.host} is not a loopback address, so it needs --api-key")
        if self.admin_key in {key.split(",")[0] for key in self.api_keys}:
            raise ValueError("the admin key must differ from every API key")
        return self
