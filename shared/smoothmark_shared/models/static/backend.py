"""The paged backend around a `StaticModel`, which can take input token ids that are still on the device."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from smoothmark_shared.models.backends import LogitsRequest, PagedBackend
from smoothmark_shared.models.static.layout import MAX_PASS_TOKENS
from smoothmark_shared.models.static.model import StaticModel


class StaticBackend(PagedBackend):
    model: StaticModel
    max_batched_tokens = MAX_PASS_TOKENS

    def __init__(self, model: StaticModel, capacity: int) -> None:
        super().__init__(model, capacity, "static")

    def run_pending_requests(
        self, requests: Sequence[LogitsRequest], pending_ids: Tensor
    ) -> Iterator[tuple[Tensor, int]]:
        """Like `run_requests`, but request i is extended by `pending_ids[i]`, for the first `len(pending_ids)`."""
        self.model.set_pending_ids(pending_ids)
        try:
            yield from self._run_batches(requests, len(pending_ids))
        finally:
            self.model.set_pending_ids(None)
