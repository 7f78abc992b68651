"""The OpenMP team size under simulated contention."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from smoothmark_server.engine import thread_limiter
from smoothmark_shared.models.cpu_kernels.architectures import IS_PLATFORM_SUPPORTED

pytestmark = pytest.mark.skipif(not IS_PLATFORM_SUPPORTED, reason="it needs Linux and GNU OpenMP")


@pytest.mark.parametrize(("core_count", "busy_count"), [(2, 1), (16, 1), (16, 8)])
def test_team_shrinks_to_the_free_cores_and_grows_again(core_count, busy_count, monkeypatch):
    waits, initial_count = [], torch.get_num_threads()
    monkeypatch.setattr(thread_limiter, "read_run_queue_seconds", lambda: sum(waits))

    def simulate_steps():
        torch.get_num_threads()  # The first call in a thread initializes its team size.
        limiter, counts = thread_limiter.ThreadLimiter(core_count), []
        for step in range(240):
            limiter.update_thread_count(step / 8)
            counts.append(torch.get_num_threads())
            shared_core_count = max(0, counts[-1] + busy_count * (20 <= step < 200) - core_count)
            waits.append(shared_core_count / 2 / 8)
        return counts

    with ThreadPoolExecutor(1) as executor:
        counts = executor.submit(simulate_steps).result()
    assert set(counts[:20]) == set(counts[230:]) == {core_count}
    assert counts[40:200].count(core_count - busy_count) > 0.8 * 160
    assert torch.get_num_threads() == initial_count
