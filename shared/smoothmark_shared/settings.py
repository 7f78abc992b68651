"""Base classes for settings. A field's description is its help text on the command line."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

BackendName = Literal["auto", "compiled", "static", "paged", "transformers"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


class DeviceSettings(Settings):
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N.")
    dtype: str = Field("auto", description="auto, float32, float16 or bfloat16.")
    backend: BackendName = Field("auto", description="The inference backend; auto selects the fastest supported one.")
