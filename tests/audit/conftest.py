import pytest

from smoothmark_attacker.registry import METHODS

COPIER = '''
from smoothmark_attacker import TokenMethod
from smoothmark_attacker.declarations import Need


class Copier(TokenMethod):
    """Samples from the logprobs, which removes exactly a watermark that they do not show."""

    needs = Need.CONTINUATION | Need.WHOLE_DISTRIBUTIONS

    def logits(self, prefixes):
        return self.attack.whole(prefixes)
'''


@pytest.fixture
def copier(tmp_path_factory, monkeypatch):
    """Install a plug-in attack, and return the settings under which it succeeds."""
    directory = tmp_path_factory.getbasetemp() / "plug-ins"
    directory.mkdir(exist_ok=True)
    (directory / "copier.py").write_text(COPIER)
    monkeypatch.syspath_prepend(directory)
    monkeypatch.setitem(METHODS._paths, "copier", "copier:Copier")
    short_texts = {"max_tokens": 48, "false_positive_rate": 0.01}  # The default rate needs longer texts.
    return {"sources": ["copier"], "logprobs_mode": "raw", "max_logprobs": -1, "delta": 4, **short_texts}
