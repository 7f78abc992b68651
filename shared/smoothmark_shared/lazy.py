"""Lazy package exports, so that importing a package does not import torch."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any


def create_lazy_getattr(names_by_module: Mapping[str, Sequence[str]], **renamed: str) -> Callable[[str], Any]:
    """Return a module-level `__getattr__`. `renamed` maps an exported name to a `module:name` that differs from it."""
    paths = {name: f"{module}:{name}" for module, names in names_by_module.items() for name in names} | renamed

    def get_attribute(name: str) -> Any:
        if name not in paths:
            raise AttributeError(name)
        return pkgutil.resolve_name(paths[name])

    return get_attribute
