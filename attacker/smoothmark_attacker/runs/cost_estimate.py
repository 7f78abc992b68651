"""The query cost of a method that extracts full distributions, printed and compared with the budget in advance."""

from smoothmark_attacker.method import Method
from smoothmark_shared.errors import InputError
from smoothmark_shared.progress import console


class CostEstimate:
    def __init__(self, text_count: int) -> None:
        """`text_count` is 0 for the `infer` command."""
        self._text_count = text_count
        self._printed_queries: int | None = None

    def check_budget(self, method: Method) -> None:
        """Print the estimate if it has changed, and raise InputError if --max-queries cannot finish one text."""
        settings = method.settings
        if (total_queries := method.estimate_queries(self._text_count * settings.max_tokens)) is None:
            return
        queries_per_text = method.estimate_queries(settings.max_tokens) or 0
        if self._text_count and settings.max_queries is not None and settings.max_queries < queries_per_text:
            raise InputError(
                f"--max-queries {settings.max_queries} is too small: with --max-tokens {settings.max_tokens}, "
                f"the first text of --method {settings.method} takes about {queries_per_text:,} queries"
            )
        if total_queries != self._printed_queries:
            label = "Estimate" if self._printed_queries is None else "Revised estimate"
            console.print(f"{label}: about {total_queries:,} queries in all. --max-queries sets a limit.")
            self._printed_queries = total_queries
