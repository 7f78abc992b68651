"""Progress is reported while a job is still running."""

import re

from smoothmark_audit.api import audit
from smoothmark_audit.jobs import progress
from support import KEY, build_tiny_study, start_proxy, start_server, wait_until


def test_queries_are_reported_while_the_endpoint_is_slow(tiny, tmp_path, monkeypatch):
    lines = []
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0.002)
    monkeypatch.setattr(progress.console, "print", lambda *parts, **_: lines.append(" ".join(map(str, parts))))

    def forward_after_progress_line(path, body, forward):
        line_count = len(lines)
        wait_until(lambda: len(lines) > line_count + 1, 10)
        return forward(body)

    with start_server(tiny, delta=6) as server, start_proxy(server.url, forward_after_progress_line) as url:
        audit(build_tiny_study(tiny, target=None, url=url, watermark="unigram", key=KEY), out=tmp_path)
    for stage in ("Examining", "Controls"):
        counts = [int(count) for count in re.findall(rf"{stage}, running .*: (\d+) queries sent", "\n".join(lines))]
        assert len(set(counts)) > 2
