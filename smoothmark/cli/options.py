"""Generates flags from settings fields, so that each setting's name, default and help text are declared once."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer import Option

from smoothmark_server.watermarks.settings import check_config_argument, check_watermark_name

Command = Callable[..., None]
JsonOption = Annotated[bool, Option("--json", help="Print JSON.")]
TextFieldOption = Annotated[
    str | None, Option(help="The field or column with the text, such as answer or data.0.body. Default: text.")
]
# The shell splits unquoted JSON into several arguments. These checks run before any error can quote one of them.
EARLY_CHECKS: dict[str, Callable[[str], None]] = {
    "watermark": check_watermark_name,
    "watermark_config": check_config_argument,
}


def add_settings_flags(model: type[BaseModel], only: Collection[str] | None = None) -> Callable[[Command], Command]:
    """Add a flag to a command for each field of `model`, or for each field in `only`.

    The command's `**options` receive the flags that the user set, keyed by field name. A field's `json_schema_extra`
    can override the `flag` name and add an `envvar`.
    """
    fields = {name: field for name, field in model.model_fields.items() if only is None or name in only}
    field_names = {_get_schema_extra(field).get("flag", name): name for name, field in fields.items()}

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            flags = {name: arguments.pop(flag) for flag, name in field_names.items()}
            provided_options = {
                name: value for name, value in flags.items() if value is not None and value is not False
            }
            command(**arguments, **provided_options)

        declared_parameters = [
            parameter
            for parameter in inspect.signature(command).parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        parameters = declared_parameters + [_create_parameter(flag, fields[name]) for flag, name in field_names.items()]
        annotations = {parameter.name: parameter.annotation for parameter in parameters}
        run_command.__dict__["__signature__"], run_command.__annotations__ = inspect.Signature(parameters), annotations
        return run_command

    return decorate_command


def _get_schema_extra(field: FieldInfo) -> dict[str, Any]:
    return field.json_schema_extra if isinstance(field.json_schema_extra, dict) else {}


def _create_callback(check_value: Callable[[str], None]) -> Callable[[str | None], str | None]:
    def check_option(value: str | None) -> str | None:
        if value is not None:
            check_value(value)
        return value

    return check_option


def _create_parameter(flag: str, field: FieldInfo) -> inspect.Parameter:
    field_type: Any = field.annotation
    if get_origin(field_type) in (Union, UnionType):
        field_type = get_args(field_type)[0]
    help_sentences = [field.description or ""]
    if get_origin(field_type) is Literal:
        help_sentences.append(f"One of {', '.join(get_args(field_type))}.")
    if type(field.default) in (int, float, str):
        help_sentences.append(f"Default: {field.default}.")
    # A type that Typer cannot convert is passed to pydantic as a string.
    option_type: Any = list[str] if get_origin(field_type) is tuple else str
    is_secret_integer = field_type is int and not field.repr  # Typer's error would quote an invalid value.
    if field_type in (bool, int, float, Path) and not is_secret_integer:
        option_type = field_type
    option = Option(
        f"--{flag.replace('_', '-')}",
        help=" ".join(help_sentences),
        envvar=_get_schema_extra(field).get("envvar"),
        metavar="INTEGER" if is_secret_integer else None,
        callback=_create_callback(EARLY_CHECKS[flag]) if flag in EARLY_CHECKS else None,
    )
    default = ... if field.is_required() else False if field_type is bool else None
    return inspect.Parameter(
        flag, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[option_type | None, option]
    )
