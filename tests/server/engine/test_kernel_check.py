import pytest
import torch

from smoothmark_server.engine import kernel_check
from smoothmark_server.watermarks import WatermarkParams
from smoothmark_server.watermarks.keyed import KeyedGreenList


@pytest.mark.parametrize("fault", [None, "wrong values", "NaN", "exception"])
def test_triton_is_disabled_only_if_the_device_result_differs(fault, monkeypatch):
    class FaultyGreenList(KeyedGreenList):
        call_count = 0

        def mark(self, prefixes, logits):
            self.call_count += 1  # The second call is the device's.
            if self.call_count == 1 or fault is None:
                return super().mark(prefixes, logits)
            if fault == "exception":
                raise RuntimeError("out of shared memory")
            return logits * torch.nan if fault == "NaN" else logits

    reasons = []
    monkeypatch.setattr(kernel_check, "supports_triton", lambda device: True)
    monkeypatch.setattr(kernel_check, "disable_triton", lambda device, reason: reasons.append(reason))
    kernel_check.prepare_kernels(FaultyGreenList(WatermarkParams(400, 1)), 400, torch.device("cpu"))
    assert len(reasons) == (fault is not None)
