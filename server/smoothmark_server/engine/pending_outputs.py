"""The results of one sampling step, while the device is still computing them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from smoothmark_server.engine.logprob_policy import LogprobPolicy
from smoothmark_server.engine.sequence import SamplingParams, TokenOutput
from smoothmark_shared.models.transfer import to_device


class PendingOutputs:
    """Queues the logprob computation and all copies to the host, so that a step needs one synchronization.

    `token_ids` stays on the device, where the next forward pass can read it before the host does.
    """

    def __init__(
        self, token_ids: Tensor, logits: Tensor, params: Sequence[SamplingParams], logprob_policy: LogprobPolicy
    ) -> None:
        self.token_ids, self._params, self._logprob_policy = token_ids, params, logprob_policy
        self._top_rows = [
            row for row, item in enumerate(params) if item.logprobs is not None and not item.full_logprobs
        ]
        self._full_rows = [row for row, item in enumerate(params) if item.logprobs is not None and item.full_logprobs]
        results = {"token_ids": token_ids}
        if self._top_rows:
            rows = to_device(self._top_rows, logits.device)
            logprobs = logits[rows].log_softmax(-1)
            results["token_logprobs"] = logprobs.gather(1, token_ids[rows, None])[:, 0]
            top_count = max(params[row].logprobs or 0 for row in self._top_rows)
            results["top_logprobs"], results["top_ids"] = logprobs.topk(top_count)
        if self._full_rows:
            results["full_logprobs"] = logits[to_device(self._full_rows, logits.device)].log_softmax(-1)
        self._host_results = {name: _copy_to_host(tensor) for name, tensor in results.items()}
        self._copy_event = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None

    def wait_for_outputs(self) -> list[TokenOutput]:
        """Return one output for each row, with the logprobs that the row's parameters request."""
        if self._copy_event:
            self._copy_event.synchronize()
        results = {name: tensor.numpy() for name, tensor in self._host_results.items()}
        outputs = list(map(TokenOutput, results["token_ids"].tolist()))
        for index, row in enumerate(self._top_rows):
            top_slice = np.s_[index, None, : self._params[row].logprobs]
            [outputs[row]] = self._logprob_policy.build_outputs(
                results["token_ids"][row, None],
                results["token_logprobs"][index, None],
                results["top_ids"][top_slice],
                results["top_logprobs"][top_slice],
            )
        for index, row in enumerate(self._full_rows):
            outputs[row] = self._logprob_policy.build_full_output(
                outputs[row].token_id, results["full_logprobs"][index]
            )
        return outputs


def _copy_to_host(tensor: Tensor) -> Tensor:
    """On CUDA the copy is asynchronous, and its result is valid only after the stream reaches it."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda)
