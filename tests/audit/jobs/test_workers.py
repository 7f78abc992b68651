"""Jobs in local worker processes."""

import psutil
import pytest
import torch

from smoothmark_audit.api import audit, load_study
from smoothmark_audit.jobs.workers import count_workers
from smoothmark_shared.errors import InputError, SmoothmarkError
from support import KEY, ROOT, build_tiny_study

SCHEME_SOURCE = (ROOT / "examples/my_scheme.py").read_text()


@pytest.fixture(autouse=True)
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def list_worker_processes():
    return [child for child in psutil.Process().children() if "jobs.workers" in " ".join(child.cmdline())]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, 2), ({"workers": 8}, 2), ({"workers": 1}, 1), ({"device": "cuda"}, 1), ({"url": "http://127.0.0.1:1/v1"}, 1)],
)
def test_worker_count(settings, expected):
    assert count_workers(load_study(None, "compare", (), {"device": "cpu"} | settings)) == expected


@pytest.mark.slow
def test_workers_give_the_same_results_for_a_notebook_class_that_prints(tiny, tmp_path):
    namespace = {"__name__": "__main__"}
    exec(SCHEME_SOURCE.replace("return lambda", "print('reply'); return lambda"), namespace)
    study = build_tiny_study(tiny, key=KEY, delta=5, watermarks=[namespace["MyScheme"], "keyed"], device="cpu")
    parallel, serial = (audit(study, out=tmp_path / str(count), workers=count) for count in (2, 1))
    assert [source.scores for source in parallel.sources] == [source.scores for source in serial.sources]
    assert not list_worker_processes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("statement", "error_type", "message"),
    [("1 / 0", InputError, "ZeroDivisionError"), ("os._exit(9)", SmoothmarkError, "status 9.*--workers 1")],
)
def test_failure_in_a_worker_is_reported(tiny, tmp_path, statement, error_type, message):
    failure = f"os.getpid() == {psutil.Process().pid} or {statement}; return lambda"
    (path := tmp_path / "failing.py").write_text("import os\n" + SCHEME_SOURCE.replace("return lambda", failure))
    study = build_tiny_study(tiny, key=KEY, watermark=f"{path}:MyScheme", device="cpu")
    with pytest.raises(error_type, match=message):
        audit(study, out=tmp_path / "out", workers=2)
    assert not list_worker_processes()
