"""Loading a scheme from FILE.py:CLASS, MODULE:CLASS or a class, and registering it under its class name.

Only the entry points for a user's own flag, study or call use this module. Settings, key records and results contain
just the name, and resolving a name never runs code.
"""

import importlib
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any

from smoothmark_server.watermarks import WATERMARKS
from smoothmark_server.watermarks.external.errors import translate_scheme_errors
from smoothmark_server.watermarks.external.source_digest import compute_source_digest
from smoothmark_shared.errors import InputError

CLASS_REFERENCE = re.compile(r"(?P<location>[^{}\"]+\.py|[^\W\d][\w.]*):(?P<class_name>[^\W\d]\w*)")


@dataclass(frozen=True)
class SchemeSource:
    """What another process needs before it can unpickle the scheme's class."""

    directory: Path  # The import root of the scheme's own modules.
    path: Path | None = None  # The file of FILE.py:CLASS.
    code: bytes = b""
    digest: str = ""

    def import_module(self) -> ModuleType | None:
        """Make `directory` importable, and execute `code` unless this process already has."""
        if str(self.directory) not in sys.path:
            sys.path.append(str(self.directory))
        if self.path is None:
            return None
        # The name depends on the content and not on the path, so an edited file is a new module.
        name = f"scheme_{sha256(self.code).hexdigest()[:16]}"
        if name not in sys.modules or Path(sys.modules[name].__file__ or "") != self.path:
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = str(self.path)
            try:
                with translate_scheme_errors(f"loading {self.path.name}"):
                    exec(compile(self.code, self.path, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


scheme_sources: dict[str, SchemeSource] = {}  # By registered name.


def is_class_reference(value: Any) -> bool:
    return isinstance(value, type) or (isinstance(value, str) and bool(CLASS_REFERENCE.fullmatch(value)))


def resolve_watermark(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's settings, with a class or a reference in `watermark` loaded and replaced by its name."""
    if not is_class_reference(reference := values.get("watermark")):
        return dict(values)
    return {**values, "watermark": load_schemes([reference])[reference]}


def load_schemes(references: Sequence[Any]) -> dict[Any, str]:
    """Load and register each of `references`, and return their names. Equal class names get a numeric suffix."""
    names, classes = {}, dict[str, type]()
    for reference in dict.fromkeys(references):
        scheme, source = _load_class(reference)
        name, suffix = scheme.__name__, 1
        while classes.get(name, scheme) is not scheme or name in WATERMARKS.names:
            suffix += 1
            name = f"{scheme.__name__}-{suffix}"
        names[reference], classes[name] = name, scheme
        register_scheme(name, scheme, replace(source, digest=compute_source_digest(scheme, source.directory)))
    return names


def register_scheme(name: str, scheme: type, source: SchemeSource) -> None:
    WATERMARKS.register_class(name, scheme)
    scheme_sources[name] = source


def get_source_digest(name: str) -> str:
    """Return the digest of a registered scheme's code, or "" for an installed scheme."""
    return scheme_sources[name].digest if name in scheme_sources else ""


def anchor_reference(value: Any, directory: Path) -> Any:
    """Resolve the file of a FILE.py:CLASS against `directory`. Any other value is returned unchanged."""
    match = CLASS_REFERENCE.fullmatch(value) if isinstance(value, str) else None
    if not (match and match["location"].endswith(".py")):
        return value
    return f"{directory / Path(match['location']).expanduser()}:{match['class_name']}"


def _load_class(reference: str | type) -> tuple[type, SchemeSource]:
    from smoothmark_server.watermarks.base import Watermark

    source = None
    if isinstance(reference, type):
        scheme = reference
    else:
        location, _, class_name = reference.rpartition(":")
        module, source = _load_file(location) if location.endswith(".py") else (_load_module(location), None)
        if not hasattr(module, class_name):
            schemes = [name for name, value in vars(module).items() if Watermark in getattr(value, "__mro__", ())[2:]]
            raise InputError(f"{location} has no class {class_name}; its schemes are: {', '.join(schemes) or 'none'}")
        scheme = getattr(module, class_name)
    if not (isinstance(scheme, type) and issubclass(scheme, Watermark)):
        raise InputError(f"{getattr(scheme, '__name__', reference)} must be a subclass of smoothmark.ExternalWatermark")
    return scheme, source or SchemeSource(_find_import_root(scheme.__module__))


def _load_file(location: str) -> tuple[ModuleType | None, SchemeSource]:
    path = Path(location).expanduser().resolve()
    try:
        source = SchemeSource(path.parent, path, path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {location}: {error.strerror}") from None
    return source.import_module(), source


def _load_module(name: str) -> ModuleType:
    SchemeSource(Path.cwd()).import_module()
    with translate_scheme_errors(f"importing {name}"):
        return importlib.import_module(name)


def _find_import_root(module_name: str) -> Path:
    """Return the directory of a script or of a module's top-level package, or the working directory of a notebook."""
    package = sys.modules.get(module_name.partition(".")[0])
    if not (file := getattr(package, "__file__", None)):
        return Path.cwd()
    return Path(file).absolute().parents[1 if hasattr(package, "__path__") else 0]
