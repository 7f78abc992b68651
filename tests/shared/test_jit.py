import os
import re
import subprocess
import sys

from support import ROOT

SCRIPT = """
from smoothmark_shared.jit import njit_cached

@njit_cached("(int64,)")
def double(value):
    return 2 * value

print(double(21))
"""


def test_kernel_runs_without_a_writable_cache_directory(tmp_path):
    (tmp_path / "kernel.py").write_text(SCRIPT)
    blocker = tmp_path / "__pycache__"
    blocker.touch()  # Unlike permissions, a regular file at this path also blocks root.
    environment = os.environ | dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocker))
    process = subprocess.run([sys.executable, tmp_path / "kernel.py"], env=environment, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("42\n", "")


def test_only_njit_cached_enables_the_numba_cache():
    sources = [path for role in ("shared", "server", "attacker", "audit") for path in (ROOT / role).rglob("*.py")]
    assert [path.name for path in sources if re.search(r"jit\([^\n]*\bcache=True", path.read_text())] == ["jit.py"]
