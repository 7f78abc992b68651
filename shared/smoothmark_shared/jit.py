"""numba compilation with a disk cache, where one is writable."""

from collections.abc import Callable
from typing import Any

from numba import njit


def njit_cached(*signatures: str, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` with its disk cache. With no writable cache directory, each process compiles the function again."""

    def compile_function(function: Callable[..., Any]) -> Any:
        try:
            return njit(*signatures, cache=True, **options)(function)
        except RuntimeError as error:
            if "no locator available" not in str(error):
                raise
            return njit(*signatures, **options)(function)

    return compile_function
