from typing import ClassVar

import numpy as np
import pytest
from pydantic import Field

from smoothmark_attacker.state import StateField, Stateful, StateRecord
from smoothmark_shared.errors import InputError


class Header(StateRecord):
    token_count: int = Field(alias="size")


class Counter(Stateful):
    state_fields: ClassVar = {"counts": StateField("values")}

    def __init__(self):
        self.values = np.zeros(2)


class Parent(Stateful):
    state_fields: ClassVar = {"bias": StateField("bias", encode=lambda bias: np.array(list(bias.items())), decode=dict)}
    state_children = ("counter",)

    def __init__(self):
        self.bias, self.counter, self.seconds = {}, Counter(), None

    def rebuild_derived_state(self):
        self.total = self.counter.values.sum()


class Derived(Parent):
    state_fields: ClassVar = {"elapsed": StateField("seconds", float, optional=True)}
    state_records: ClassVar = {"header": Header}


@pytest.fixture
def original():
    instance = Derived()
    instance.bias, instance.header, instance.counter.values = {3: 4}, Header(token_count=7), np.array([1.0, 2.0])
    return instance


@pytest.mark.parametrize("seconds", [None, 0.0, 1.5])
def test_inherited_declarations_round_trip_under_stored_names(original, seconds):
    original.seconds, restored = seconds, Derived()
    restored.restore(state := original.state())
    original.counter.values += 1
    assert set(state) == {"bias", "counts", "size"} | (set() if seconds is None else {"elapsed"})
    assert (restored.bias, restored.header, restored.seconds, restored.total) == ({3: 4}, original.header, seconds, 3)
    assert restored.counter.values.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("name", "array"), [("counts", None), ("size", None), ("elapsed", np.zeros(2)), ("bias", np.zeros((1, 3)))]
)
def test_missing_or_invalid_array_is_named_in_error(original, name, array):
    state = {key: value for key, value in (original.state() | {name: array}).items() if value is not None}
    with pytest.raises(InputError, match=f"damaged: {name}"):
        Derived().restore(state)
