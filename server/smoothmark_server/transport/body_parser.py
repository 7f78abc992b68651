"""Parsing and validating request bodies within limits, without blocking the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import orjson
from pydantic import ValidationError

from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.protocol.schema.base import UNION_TAGS
from smoothmark_server.transport.body_reader import SMALL_BODY_BYTES
from smoothmark_shared.errors import ModelT, describe_validation_error

INLINE_BODY_BYTES = 32_768  # Parsing a larger body could block the event loop for more than a millisecond.
MAX_CONTAINERS = 50_000  # Each list or object takes 3 bytes of JSON, but at least 100 bytes of memory.
MAX_STRINGS = 100_000  # Includes object keys. Each takes about 200 bytes to parse and validate.
MAX_VALUES = 600_000  # Admits 256 prompts of 2,048 token ids.
NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[{,'))

ParsedT = TypeVar("ParsedT")
# One worker, so that large bodies neither accumulate in memory nor starve the event loop of the GIL.
_large_body_executor = ThreadPoolExecutor(1, "large-bodies")
# A separate queue, so that a typical chat request never waits behind bodies of megabytes.
_small_body_executor = ThreadPoolExecutor(1, "small-bodies")


async def run_off_event_loop(parse: Callable[[bytes], ParsedT], content: bytes) -> ParsedT:
    """Return `parse(content)`, from a worker thread if `content` is large."""

    def run_parser() -> ParsedT | ApiError:
        try:
            return parse(content)
        except ApiError as error:
            return error.copy_without_traceback()

    if len(content) <= INLINE_BODY_BYTES:
        return parse(content)
    executor = _small_body_executor if len(content) <= SMALL_BODY_BYTES else _large_body_executor
    result = await asyncio.get_running_loop().run_in_executor(executor, run_parser)
    if isinstance(result, ApiError):
        raise result.copy_without_traceback()  # Raising `result` itself would create a reference cycle.
    return result


async def parse_body(model: type[ModelT], content: bytes) -> ModelT:
    return await run_off_event_loop(lambda content: validate_body(model, parse_json(content)), content)


def parse_json(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_CONTAINERS:
        _check_element_counts(content)
    try:
        document = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ApiError("the body must be a JSON object")
    return document


def validate_body(model: type[ModelT], document: dict[str, Any]) -> ModelT:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        location, cause = describe_validation_error(error)
        raise ApiError(cause, *(part for part in location if part not in UNION_TAGS)) from None


def _check_element_counts(content: bytes) -> None:
    """Runs before parsing, which takes up to 30 times the body's size in memory."""
    # Once escapes are removed, a character is outside every string if an even number of quotes precedes it.
    structure = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, NON_STRUCTURAL_BYTES)
    if structure.count(b'"') > 2 * MAX_STRINGS:
        raise ApiError(f"the body has more than {MAX_STRINGS} strings and object keys, such as logit_bias entries")
    characters = np.frombuffer(structure, np.uint8)
    unquoted = characters[~np.logical_xor.accumulate(characters == ord('"'))].tobytes()
    if unquoted.count(b"[") + unquoted.count(b"{") > MAX_CONTAINERS:
        raise ApiError(f"the body has more than {MAX_CONTAINERS} lists and objects")
    if unquoted.count(b",") >= MAX_VALUES:
        raise ApiError(f"the body has more than {MAX_VALUES} values")
