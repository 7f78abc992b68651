"""The error that a failed key search raises."""

from smoothmark_attacker.errors import NoRoute


class NoKey(NoRoute):
    """No key was found that reproduces the endpoint's green lists.

    `construction` names the scheme if it was recognized nonetheless. Unless `exhausted` is true, some keys were not
    tested, and one of them may be correct.
    """

    def __init__(self, reason: str, *, exhausted: bool, construction: str | None = None) -> None:
        super().__init__(f"no key {'fits' if exhausted else 'was found'}: {reason}")
        self.exhausted, self.construction = exhausted, construction
