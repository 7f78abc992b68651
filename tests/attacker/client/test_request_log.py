import pytest
from hypothesis import given
from hypothesis import strategies as st

from smoothmark_attacker import BudgetExhausted
from smoothmark_attacker.client.request_log import UNSENT, RequestLog
from support import read_json_lines

pytestmark = pytest.mark.quick


def test_truncated_last_line_is_dropped(tmp_path):
    request_log = RequestLog(path := tmp_path / "ledger.jsonl")
    request_log.finish_request(request_log.begin_request("completions", 9, 1), 200, 7, 1)
    request_log.close()
    path.write_bytes(path.read_bytes() + b'{"time":1,"pha')
    request_log = RequestLog(path)
    request_log.begin_request("completions", 2, 1)
    request_log.close()
    assert [line["queries"] for line in read_json_lines(path)] == [7, 2]


@given(st.lists(st.tuples(st.integers(1, 9), st.sampled_from([200, UNSENT, None])), max_size=8))
def test_budget_is_exact_across_resumed_runs(tmp_path_factory, requests):
    """A status of None is a request that was in flight at a crash."""
    path = tmp_path_factory.mktemp("run") / "ledger.jsonl"
    for max_cost, status in requests:
        request_log = RequestLog(path, 100)
        entry = request_log.begin_request("completions", max_cost, 0)
        if status is not None:
            request_log.finish_request(entry, status, max_cost - 1 if status == 200 else 0, 0)
        request_log.close()
    billed_queries = [max_cost - (status == 200) for max_cost, status in requests if status != UNSENT]
    request_log = RequestLog(path, 100)
    assert (request_log.queries, request_log.get_summary()["requests"]) == (sum(billed_queries), len(billed_queries))
    with pytest.raises(BudgetExhausted):
        request_log.begin_request("completions", 101 - sum(billed_queries), 0)
    request_log.begin_request("completions", 100 - sum(billed_queries), 0)
    assert request_log.remaining_queries == 0
    request_log.close()
