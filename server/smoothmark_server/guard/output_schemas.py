"""Limits on a JSON Schema that constrains decoding, since it can force the output's prefix or its length."""

import reprlib
from collections.abc import Iterator
from typing import Any

import orjson

from smoothmark_server.guard.output_patterns import count_forced_letters
from smoothmark_server.protocol.errors import ApiError
from smoothmark_server.protocol.rules import FORBIDDEN
from smoothmark_server.protocol.schema.messages import FunctionDefinition
from smoothmark_server.protocol.schema.requests import ChatBody
from smoothmark_server.protocol.schema.responses import ResponsesBody, ResponsesTool

MAX_LITERAL_CHARACTERS = 64  # For one `const`, `enum` member or property name.
MAX_FORCED_CHARACTERS = 512  # For one schema, so that a prefix cannot be split over many literals.
MAX_MINIMUM_LENGTH = 256
MAX_PATTERNS = 64  # Distinct patterns per request, which bounds the time to parse them.
MINIMUM_LENGTH_KEYWORDS = ("minLength", "minItems", "minProperties", "minContains")
NAME_MAP_KEYWORDS = ("properties", "$defs", "definitions")  # The keys of these objects are names, not keywords.


def check_output_schemas(body: ChatBody | ResponsesBody) -> None:
    pattern_letter_counts: dict[str, int] = {}
    for schema, field in _iterate_enforced_schemas(body):
        _check_schema(schema, field, pattern_letter_counts)


def _iterate_enforced_schemas(body: ChatBody | ResponsesBody) -> Iterator[tuple[Any, str]]:
    """Yields each schema that constrains decoding, and the request field that contains it."""
    functions: list[FunctionDefinition | ResponsesTool]
    if isinstance(body, ChatBody):
        if body.response_format:
            yield body.response_format.json_schema, "response_format"
        functions = [tool.function for tool in body.tools or ()]
    else:
        if body.text and body.text.format:
            yield body.text.format.schema_, "text"
        functions = [function for tool in body.tools or () for function in (tool, *(tool.tools or ()))]
    is_tool_forced = body.tool_choice not in (None, "none", "auto")
    yield from ((function.parameters, "tools") for function in functions if is_tool_forced or function.strict)


def _check_pattern(pattern: Any, field: str, letter_counts: dict[str, int]) -> int:
    """Return the number of letters that `pattern` forces. `letter_counts` caches it for the request's patterns."""
    if not isinstance(pattern, str):
        raise ApiError("pattern must be a string", field)
    if pattern not in letter_counts:
        if len(letter_counts) == MAX_PATTERNS:
            raise ApiError(f"more than {MAX_PATTERNS} distinct patterns are {FORBIDDEN}", field)
        try:
            letter_counts[pattern] = count_forced_letters(pattern, MAX_MINIMUM_LENGTH)
        except ValueError as error:
            raise ApiError(f"the pattern {reprlib.repr(pattern)} {error}, which is {FORBIDDEN}", field) from None
    return letter_counts[pattern]


def _check_schema(schema: Any, field: str, pattern_letter_counts: dict[str, int]) -> None:
    forced_characters = 0
    for subschema in _iterate_subschemas(schema):
        if subschema.get("patternProperties"):
            raise ApiError(f"patternProperties in an enforced schema is {FORBIDDEN}", field)
        if pattern := subschema.get("pattern"):
            forced_characters += _check_pattern(pattern, field, pattern_letter_counts)
        if str(subschema.get("$ref")).rpartition("/")[2] in NAME_MAP_KEYWORDS:
            raise ApiError(f"a $ref to a map of names is {FORBIDDEN}", field)
        for keyword in MINIMUM_LENGTH_KEYWORDS:
            minimum = subschema.get(keyword) or 0
            if not isinstance(minimum, int | float) or minimum > MAX_MINIMUM_LENGTH:
                raise ApiError(f"{keyword} must be a number of at most {MAX_MINIMUM_LENGTH} on this server", field)
        for keyword, alternatives, is_constant in _iterate_literals(subschema):
            texts = [value if isinstance(value, str) else orjson.dumps(value).decode() for value in alternatives]
            if (length := max(map(len, texts), default=0)) > MAX_LITERAL_CHARACTERS:
                raise ApiError(f"{keyword} has a value of more than {MAX_LITERAL_CHARACTERS} characters", field)
            # One-word property names and choices among one-word labels are ordinary, and are not counted.
            if is_constant or any(len(text.split()) > 1 for text in texts):
                forced_characters += length
    if forced_characters > MAX_FORCED_CHARACTERS:
        raise ApiError(
            f"const, enum, pattern and property names force more than {MAX_FORCED_CHARACTERS} characters", field
        )


def _iterate_subschemas(node: Any) -> Iterator[dict[str, Any]]:
    """Visits the values of unknown keywords too, because `$ref` can point at them."""
    if isinstance(node, list):
        for item in node:
            yield from _iterate_subschemas(item)
    elif isinstance(node, dict):
        yield node
        for keyword, value in node.items():
            is_name_map = keyword in NAME_MAP_KEYWORDS and isinstance(value, dict)
            yield from _iterate_subschemas(list(value.values()) if is_name_map else value)


def _iterate_literals(subschema: dict[str, Any]) -> Iterator[tuple[str, list[Any], bool]]:
    """Yields a keyword, the values of which the output must contain one, and whether that is a constant value."""
    if "const" in subschema:
        yield "const", [subschema["const"]], True
    if isinstance(members := subschema.get("enum"), list):
        yield "enum", members, all(member == members[0] for member in members)
    names = {
        name: keyword
        for keyword in ("required", "properties")
        if isinstance(subschema.get(keyword), list | dict)
        for name in subschema[keyword]
        if isinstance(name, str)
    }
    for name, keyword in names.items():
        yield keyword, [name], False
