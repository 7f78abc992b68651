"""The public Python API."""

import re
import subprocess
import sys

import smoothmark
from support import ROOT


async def test_manual_example_runs_inside_an_event_loop(capsys):
    """A notebook's cells run inside an event loop, as this test does."""
    example, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    exec(example, {})
    watermarked_line, attacked_line = capsys.readouterr().out.splitlines()
    assert "This text is watermarked" in watermarked_line
    assert "is watermarked" not in attacked_line


def test_import_loads_no_heavy_dependency():
    code = "import smoothmark, sys; print(*{'numpy', 'torch', 'fastapi', 'httpx'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


def test_exports_resolve_and_errors_share_a_base_class():
    exports = [getattr(smoothmark, name) for name in dir(smoothmark)]
    errors = [export for export in exports if isinstance(export, type) and issubclass(export, Exception)]
    assert len(errors) == 7
    assert all(issubclass(error, smoothmark.SmoothmarkError) for error in errors)
    assert all(map(callable, exports))
