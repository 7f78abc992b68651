"""A digest of the code that defines a scheme, so that editing it invalidates an audit's cached jobs."""

import pickle
import sys
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

IGNORED_ATTRIBUTES = ("__dict__", "__weakref__", "__firstlineno__", "_abc_impl")


def compute_source_digest(scheme: type, directory: Path) -> str:
    """Hash the imported modules that are in `directory`, and the values that define `scheme`.

    A class in a notebook has no file, and one from a factory depends on its closure, so files alone are not enough.
    """
    local_digests = [
        _hash_module(module)
        for name, module in sorted(sys.modules.copy().items())
        if _is_local_module(name, module, directory)
    ]
    return sha256(b"\0".join([*local_digests, *_serialize_value(scheme, scheme.__module__, set())])).hexdigest()


def _is_local_module(name: str, module: Any, directory: Path) -> bool:
    package = name.partition(".")[0]
    path = vars(module).get("__file__") if isinstance(module, ModuleType) else None
    prefixes = (f"{directory / package}.py", str(directory / package / "_")[:-1])
    return isinstance(path, str) and path.startswith(prefixes) and not package.startswith("smoothmark")


@cache
def _hash_module(module: ModuleType) -> bytes:
    """The result is cached, because the process keeps the imported code even if the file changes."""
    path = Path(module.__file__ or "")
    return sha256(path.read_bytes()).digest() if path.is_file() else b""


def _serialize_value(value: Any, module_name: str, visited_ids: set[int]) -> Iterator[bytes]:
    """Yield the content of `value`. A class or function from another module than `module_name` is only named."""
    children: list[Any] = []
    if isinstance(value, type | FunctionType):
        yield f"{value.__module__}.{value.__qualname__}".encode()
        if value.__module__ == module_name and id(value) not in visited_ids:
            visited_ids.add(id(value))
            children = _list_class_parts(value) if isinstance(value, type) else _list_function_parts(value)
    elif isinstance(value, CodeType):
        children = [value.co_code, value.co_names, *value.co_consts]
    elif isinstance(value, property):
        children = [value.fget]
    elif isinstance(value, ModuleType):
        children = [value.__name__]
    elif isinstance(value, set | frozenset):  # The iteration order differs between processes.
        children = sorted(map(repr, value))
    elif isinstance(value, tuple):
        children = list(value)
    elif isinstance(value, str | bytes | int | float | None):
        yield repr(value).encode()
    elif callable(wrapped := getattr(value, "__wrapped__", None) or getattr(value, "func", None)):
        children = [wrapped, getattr(value, "args", None), getattr(value, "keywords", None)]
    else:
        try:
            yield sha256(pickle.dumps(value)).digest()
        except Exception:  # The default repr has the object's address, so the job is then not reused.
            yield repr(value).encode()
    for child in children:
        yield from _serialize_value(child, module_name, visited_ids)


def _list_class_parts(value: type) -> list[Any]:
    attributes = [
        (name, attribute)
        for name, attribute in vars(value).items()
        if name not in IGNORED_ATTRIBUTES and not name.startswith(("__pydantic", "__dataclass", "__sig", "__annot"))
    ]
    field_defaults = [(name, field.default) for name, field in getattr(value, "model_fields", {}).items()]
    return [*value.__bases__, *attributes, *field_defaults]


def _list_function_parts(function: FunctionType) -> list[Any]:
    names = sorted(_list_referenced_names(function.__code__) & function.__globals__.keys())
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    referenced_globals = [function.__globals__[name] for name in names]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *closure, *referenced_globals]


def _list_referenced_names(code: CodeType) -> set[str]:
    nested_code = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_list_referenced_names, nested_code))
