"""A pytest plugin that bounds each worker's memory, and reports the peak.

Loaded models are held by reference cycles and by `functools` caches. Releasing them costs a reload, so it happens only
when the resident set size (RSS) is above a threshold.
"""

import ctypes
import gc
import resource
import sys

import psutil
import pytest

GIB = 1 << 30
COLLECTION_THRESHOLD = 2 * GIB
# The cached models are dropped at a lower RSS between modules than between tests, which are likelier to reuse them.
MODULE_CACHE_THRESHOLD, TEST_CACHE_THRESHOLD = 2 * GIB, 3 * GIB
MODEL_CACHE_MODULES = ("support", "smoothmark_audit.models", "smoothmark_attacker.edits.entailment")

gc.set_threshold(50_000)  # As in the CLI: the default threshold slows the imports and the tests.


def get_rss():
    return psutil.Process().memory_info().rss


def collect_garbage():
    gc.collect()
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Otherwise glibc retains freed pages.
        malloc_trim(0)


def clear_caches(module):
    for value in list(vars(module).values()):
        if hasattr(type(value), "cache_clear") and value.__module__ == module.__name__:
            value.cache_clear()


def release_memory(cache_threshold):
    if get_rss() > COLLECTION_THRESHOLD:
        collect_garbage()
    if get_rss() > cache_threshold:
        for name in sys.modules.keys() & MODEL_CACHE_MODULES:
            clear_caches(sys.modules[name])
        collect_garbage()


def pytest_collection_finish():
    gc.freeze()  # Later collections skip the objects that the imports created.


@pytest.fixture(autouse=True, scope="module")
def release_memory_after_module(request):
    yield
    clear_caches(request.module)
    release_memory(MODULE_CACHE_THRESHOLD)


@pytest.fixture(autouse=True)
def release_memory_after_test(request):
    yield
    peak_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    request.node.user_properties.append(("peak_rss", peak_rss))
    release_memory(TEST_CACHE_THRESHOLD)


def pytest_terminal_summary(terminalreporter):
    reports = [report for report in terminalreporter.stats.get("", []) if report.when == "teardown"]
    if reports:
        report = max(reports, key=lambda report: dict(report.user_properties).get("peak_rss", 0))
        peak_rss = dict(report.user_properties).get("peak_rss", 0)
        terminalreporter.line(f"Peak RSS of a worker: {peak_rss / GIB:.1f} GiB, reached in {report.nodeid}")
