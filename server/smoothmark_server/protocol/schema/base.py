"""Fail-fast validation, so that an invalid body costs no more than a valid one, and its OpenAPI description."""

from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag, ValidationError, model_validator

ItemT = TypeVar("ItemT")
FailFastList = Annotated[list[ItemT], Field(fail_fast=True)]
# These tags name the members of unions. pydantic adds them to an error's location, and `validate_body` removes them.
TEXT, LIST, OBJECT, TEXTS, ID_LISTS = UNION_TAGS = ("<text>", "<list>", "<object>", "<texts>", "<id lists>")


def _get_union_tag(value: Any) -> str:
    return LIST if isinstance(value, list) else OBJECT if isinstance(value, dict) else TEXT


TextOrList = Annotated[
    Annotated[str, Tag(TEXT)] | Annotated[FailFastList[ItemT], Tag(LIST)],
    Discriminator(_get_union_tag, custom_error_type="shape", custom_error_message="Input should be a string or a list"),
]


class RequestBody(BaseModel):
    """An unknown field is rejected by name, so that none is silently ignored."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    @cache
    def get_field_names(cls) -> frozenset[str]:
        """Return the names that a request may use."""
        return frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_field(cls, data: Any) -> Any:
        """Report only the first. pydantic would report all, which takes seconds for a body of unknown fields."""
        known_names = cls.get_field_names()
        for name in data if isinstance(data, dict) else ():
            if name not in known_names:
                raise ValidationError.from_exception_data(
                    cls.__name__, [{"type": "extra_forbidden", "loc": (name,), "input": None}]
                )
        return data


def build_openapi_extra(model: type[BaseModel]) -> dict[str, Any]:
    """Return a route's `openapi_extra`, with each `$ref` of the model's schema inlined."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline_references(node: Any) -> Any:
        if isinstance(node, dict):
            if "$ref" in node:
                return inline_references(definitions[node["$ref"].rpartition("/")[2]])
            return {name: inline_references(value) for name, value in node.items()}
        return [inline_references(item) for item in node] if isinstance(node, list) else node

    return {"requestBody": {"required": True, "content": {"application/json": {"schema": inline_references(schema)}}}}
