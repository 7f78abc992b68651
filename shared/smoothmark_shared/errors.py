"""The base exceptions. The CLI prints each of them as one line."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

ModelT = TypeVar("ModelT", bound=BaseModel)


class SmoothmarkError(Exception):
    """An error whose message tells the user the cause."""


class InputError(SmoothmarkError):
    """An invalid file, flag or setting."""


class StorageError(SmoothmarkError):
    """A failure to read or write a file, for example on a full disk. The message contains the path."""


def describe_validation_error(error: ValidationError) -> tuple[tuple[str | int, ...], str]:
    """Return the location and cause of the first error. The input value is omitted, because it may be a key."""
    details = error.errors(include_input=False)[0]
    if details["type"] == "extra_forbidden":
        return details["loc"], "not supported"
    return details["loc"], details["msg"].removeprefix("Value error, ")


def validate_model(model: type[ModelT], values: Mapping[str, Any]) -> ModelT:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        location, cause = describe_validation_error(error)
        raise InputError(f"{'.'.join(map(str, location))}: {cause}" if location else cause) from None
