"""Serialization of checkpoint state as named arrays. Several objects share one file, so names must be unique."""

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import dataclass
from functools import reduce
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, create_model

from smoothmark_shared.errors import InputError, validate_model

NamedArrays = dict[str, np.ndarray]


class StateRecord(BaseModel):
    """An immutable record of arrays, numbers, strings or bytes. Its field names, or their aliases, are stored names."""

    model_config = ConfigDict(arbitrary_types_allowed=True, frozen=True, populate_by_name=True)

    def to_arrays(self) -> NamedArrays:
        return {name: np.asarray(value) for name, value in self.model_dump(by_alias=True, exclude_none=True).items()}

    @classmethod
    def is_stored_in(cls, arrays: NamedArrays) -> bool:
        return all((field.alias or name) in arrays for name, field in cls.model_fields.items() if field.is_required())

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        """Read the record's fields from `arrays`, and raise InputError if one is missing or has the wrong type."""
        stored_names = {field.alias or name for name, field in cls.model_fields.items()}
        values = {name: array if array.ndim else array.item() for name, array in arrays.items() if name in stored_names}
        try:
            return validate_model(cls, values)
        except InputError as error:
            raise InputError(f"the saved state is damaged: {error}") from None


@dataclass(frozen=True)
class StateField:
    """Maps one attribute of a `Stateful` object to one stored array."""

    attribute: str  # A dotted path, which may name a property with a setter.
    stored_type: type = np.ndarray  # Or int, float, str or bytes.
    optional: bool = False  # If true, None is not stored, and a missing array leaves the attribute unchanged.
    encode: Callable[[Any], Any] = lambda value: value  # Converts the attribute to `stored_type`.
    decode: Callable[[Any], Any] = copy  # The inverse. It copies, so that two objects never share a mutable array.


class Stateful:
    """Implements `state` and `restore` from declarations, which a subclass adds to those of its base classes.

    `restore` assigns the fields, then the records, then restores the children, and last calls `rebuild_derived_state`.
    A field that determines the type of a child is therefore a property whose setter creates that child.
    """

    state_fields: ClassVar[Mapping[str, StateField]] = {}  # By stored name.
    state_records: ClassVar[Mapping[str, type[StateRecord]]] = {}  # By attribute.
    state_children: ClassVar[tuple[str, ...]] = ()  # Attributes that have `state` and `restore` themselves.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        bases = [base for base in reversed(cls.__mro__) if issubclass(base, Stateful)]
        cls.state_fields = {name: field for base in bases for name, field in base.state_fields.items()}
        cls.state_records = {name: record for base in bases for name, record in base.state_records.items()}
        cls.state_children = tuple(dict.fromkeys(name for base in bases for name in base.state_children))

    def state(self) -> NamedArrays:
        """Return everything that a checkpoint must hold. On resumption, `restore` is called instead of `prepare`."""
        values = {
            name: field.encode(value)
            for name, field in self.state_fields.items()
            if (value := attrgetter(field.attribute)(self)) is not None
        }
        arrays = self._build_record_type()(**values).to_arrays()
        for attribute in self.state_records:
            arrays |= getattr(self, attribute).to_arrays()
        for attribute in self.state_children:
            arrays |= getattr(self, attribute).state()
        return arrays

    def restore(self, state: NamedArrays) -> None:
        """Load the result of `state`, and raise InputError if an array is missing or invalid."""
        for name, value in self._build_record_type().from_arrays(state):
            if value is not None:
                *owners, attribute = self.state_fields[name].attribute.split(".")
                try:
                    setattr(reduce(getattr, owners, self), attribute, self.state_fields[name].decode(value))
                except (TypeError, ValueError) as error:
                    raise InputError(f"the saved state is damaged: {name}: {error}") from error
        for attribute, record_type in self.state_records.items():
            setattr(self, attribute, record_type.from_arrays(state))
        for attribute in self.state_children:
            getattr(self, attribute).restore(state)
        self.rebuild_derived_state()

    def rebuild_derived_state(self) -> None:
        """Recompute the attributes that are derived from the stored ones."""

    def _build_record_type(self) -> type[StateRecord]:
        definitions: dict[str, Any] = {
            name: (field.stored_type | None, None) if field.optional else (field.stored_type, ...)
            for name, field in self.state_fields.items()
        }
        return create_model(f"{type(self).__name__}Record", __base__=StateRecord, **definitions)
