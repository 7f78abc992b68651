"""A registry of classes by name: the built-in classes, and plug-ins from entry points."""

import pkgutil
from importlib.metadata import entry_points
from typing import Any

from smoothmark_shared.errors import InputError


class Registry:
    def __init__(self, type_name: str, group: str, built_in: dict[str, str]) -> None:
        self._type_name = type_name
        plugin_paths = {entry.name: entry.value for entry in entry_points(group=group)}
        self._paths = built_in | {name: path for name, path in plugin_paths.items() if name not in built_in}
        self._loaded_classes: dict[str, type] = {}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._paths or name in self._loaded_classes)

    @property
    def names(self) -> list[str]:
        """The names of the installed classes."""
        return list(self._paths)

    def register_class(self, name: str, loaded_class: type) -> None:
        """Make a class that is not installed available in this process."""
        self._loaded_classes[name] = loaded_class

    def validate_name(self, name: str) -> str:
        if name not in self:
            raise InputError(f"unknown {self._type_name} {name!r}: choose from {', '.join(self._paths)}")
        return name

    def load_class(self, name: str) -> Any:
        return self._loaded_classes.get(name) or pkgutil.resolve_name(self._paths[self.validate_name(name)])
