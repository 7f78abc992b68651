"""`serve --revision`, with two revisions of a model in a private Hub cache."""

import shutil

import pytest
from huggingface_hub import constants

from model_families import create_family_checkpoint
from smoothmark_server.detection.recorded_watermarks import build_targets
from smoothmark_server.keys.selection import select_candidates
from smoothmark_server.serve import running
from smoothmark_shared.errors import InputError

MODEL, PINNED_COMMIT, MAIN_COMMIT = "example/model", "a" * 40, "b" * 40


def test_server_and_detector_load_the_pinned_revision(tiny, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--example--model"
    create_family_checkpoint(tiny, repository / "snapshots" / PINNED_COMMIT, "llama", 416)
    shutil.copytree(tiny, repository / "snapshots" / MAIN_COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(MAIN_COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with running(model=MODEL, revision=PINNED_COMMIT, cache_mb=1) as server:
        assert (server.model, server.engine.runner.vocab_size) == (MODEL, 416)
    for model in (None, MODEL):
        [target] = build_targets(select_candidates(model=model)).targets
        assert (target.vocabulary.revision, target.watermark.params.vocab_size) == (PINNED_COMMIT, 416)


def test_revision_of_a_directory_is_refused(tiny):
    with pytest.raises(InputError, match="applies only to a Hub model"), running(model=tiny, revision="v1"):
        pass
