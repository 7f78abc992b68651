"""What the key file records, and which of its watermarks a detector selects."""

import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from smoothmark import list_keys, restore_key, retire_key, rotate_key
from smoothmark_server.keys import storage
from smoothmark_server.keys.records import process_secrets
from smoothmark_server.keys.registration import (
    load_stored_watermarks,
    propose_key,
    record_served_watermark,
)
from smoothmark_server.keys.selection import select_candidates
from smoothmark_server.keys.storage import get_key_path
from smoothmark_server.settings import ServerSettings
from smoothmark_shared import defaults
from smoothmark_shared.errors import InputError
from support import ROOT

pytestmark = pytest.mark.quick
SECRET = 2**64 - 59


def record_watermark(model="a-model", **settings):
    """Record a watermark as a server in another process does."""
    recorded = record_served_watermark(ServerSettings(**settings), model)
    process_secrets.clear()
    return recorded


def get_selection(**provided):
    watermarks = [candidate.settings for candidate in select_candidates(**provided)]
    return [stored and (stored.watermark, stored.gamma, stored.model, stored.provided_key) for stored in watermarks]


def get_selected_keys(**provided):
    return [selection and selection[-1] for selection in get_selection(**provided)]


def install_release_file(release):
    get_key_path().parent.mkdir()
    name = {1: "key.json", 2: "key-five-schemes.json"}[release]
    shutil.copy(ROOT / f"tests/data/release-{release}" / name, get_key_path())
    return json.loads(get_key_path().read_text())["key"]


def test_each_watermark_gets_an_independent_key_that_a_restart_reuses(capsys):
    with pytest.raises(InputError, match="no key"):
        select_candidates()
    record_watermark(watermark="none")
    assert not get_key_path().exists()
    first_key = record_watermark(watermark="2gram", gamma=0.25).key
    notice = capsys.readouterr().err
    assert f"{get_key_path()}. Back up" in notice and str(first_key) not in notice
    assert "2gram" not in notice
    second_key = record_watermark("another", watermark="keyed").key
    assert first_key != second_key
    assert stat.S_IMODE(get_key_path().stat().st_mode) == 0o600
    older, newer = ("2gram", 0.25, "a-model", first_key), ("keyed", 0.5, "another", second_key)
    assert get_selection() == [newer, older]
    assert get_selection(watermark="2gram") == get_selection(model="a-model") == [older]
    assert get_selection(watermark="2gram", model="a-copy") == [("2gram", 0.25, "a-copy", first_key)]
    with pytest.raises(InputError, match=r"no key for 2gram, γ 0\.5"):
        select_candidates(watermark="2gram", gamma=0.5)
    capsys.readouterr()
    assert record_watermark(watermark="2gram", gamma=0.25, delta=4).key == first_key
    assert (get_selection(), capsys.readouterr().err) == ([older, newer], "")


def test_model_filter_retains_the_key_used_under_the_models_former_name():
    former_key, current_key = record_watermark("former").key, record_watermark("current").key
    assert get_selected_keys(model="current") == [current_key, former_key]


@pytest.mark.parametrize(
    ("origin", "settings"),
    [
        ("flag", {"watermark": "3gram", "key": SECRET}),
        ("variable", {"watermark": "3gram", "key": SECRET}),
        ("configuration", {"watermark": "vllm", "watermark_config": {"key": SECRET, "context_width": 2}}),
        ("configuration", {"watermark": "transformers", "watermark_config": {"hashing_key": SECRET}}),
        ("configuration", {"watermark": "synthid", "watermark_config": {"keys": [SECRET // 2], "ngram_len": 3}}),
        ("configuration", {"watermark": "sglang", "watermark_config": {"key": f"{SECRET:x}", "key_b": "abcdef0123"}}),
        ("generated", {"watermark": "sglang", "watermark_config": {"key_b": "abcdef0123"}}),
    ],
)
def test_provided_secret_is_not_written_and_is_required_for_detection(origin, settings, monkeypatch, capsys):
    if origin == "variable":
        monkeypatch.setenv("SMOOTHMARK_KEY", str(SECRET))
    served = record_watermark(**settings, api_keys=("hunter2",))
    assert record_watermark(**settings).provided_key == served.provided_key
    output = "".join(path.read_text() for path in get_key_path().parent.iterdir()) + capsys.readouterr().err
    for secret in (SECRET, SECRET // 2, f"{SECRET:x}", "abcdef0123", "hunter2"):
        assert str(secret) not in output
    assert [(info.key_origin, info.key_stored) for info in list_keys()] == [(origin, False)]
    (unavailable,) = select_candidates()
    assert unavailable.settings is None and "is not stored" in unavailable.error
    (candidate,) = select_candidates(**settings)
    assert (candidate.settings.provided_key, candidate.settings.options) == (served.provided_key, served.options)
    assert candidate.settings.model == "a-model"


def test_key_alone_selects_its_record_and_a_wrong_key_reports_the_record():
    record_watermark(watermark="vllm", watermark_config={"key": SECRET, "context_width": 2})
    record_watermark(watermark="3gram", key=5, gamma=0.3)
    generated_key = record_watermark().key
    assert get_selected_keys() == [generated_key, None, None]
    assert get_selection(key=5) == [("3gram", 0.3, "a-model", 5), None]
    assert get_selection(key=5, watermark="3gram") == [("3gram", 0.3, "a-model", 5)]
    assert get_selected_keys(key=6, watermark="3gram") == [6, None]
    assert select_candidates(key=SECRET)[0].settings.options.context_width == 2
    assert get_selection(key=6) == [("unigram", 0.5, defaults.TARGET, 6), None, None]
    assert get_selection(key=6, watermark="2gram") == [("2gram", 0.5, defaults.TARGET, 6)]


def test_fingerprint_is_salted_per_file():
    fingerprints = set()
    for _ in range(2):
        record_watermark(key=5)
        fingerprints.add(json.loads(get_key_path().read_text())["marks"][0]["fingerprint"])
        get_key_path().unlink()
    assert len(fingerprints) == 2


def test_transformers_defaults_to_its_published_key_without_a_record():
    assert get_selection(watermark="transformers") == [("transformers", 0.25, defaults.TARGET, 15485863)]
    key = record_watermark(watermark="transformers").key
    assert get_selection(watermark="transformers") == [("transformers", 0.25, "a-model", key)]
    record_watermark(watermark="transformers", watermark_config={"bias": 3})
    assert get_selected_keys() == [15485863, key]


def test_format_1_remains_detectable_after_migration():
    key = install_release_file(1)
    assert get_selection() == [("unigram", 0.5, defaults.TARGET, key)]
    assert record_watermark(defaults.TARGET).key == key
    new_key = record_watermark(watermark="2gram", gamma=0.25).key
    assert get_selection() == [("2gram", 0.25, "a-model", new_key), ("unigram", 0.5, defaults.TARGET, key)]
    assert get_selected_keys(watermark="2gram") == [new_key, key] != [key, key]
    retire_key(1)
    assert get_selected_keys() == [new_key]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_2_retains_all_watermarks_after_migration(encoding, capsys):
    key = install_release_file(2)
    get_key_path().write_text(get_key_path().read_text(), encoding)
    expected_keys = [15485863, 0x149F17C3D2E8BF, 4481891911369680483, key, key]
    expected_ids = {info.watermark: info.id for info in list_keys()}
    assert get_selected_keys() == expected_keys
    assert list(get_key_path().parent.iterdir()) == [get_key_path()], "reading must not write or lock"
    assert record_watermark(watermark="keyed").key == key
    assert "keys rotate 2" in capsys.readouterr().err
    assert json.loads(get_key_path().read_text())["format_version"] == 3
    assert get_selected_keys() == [key, *expected_keys[:-1]]
    assert {info.watermark: info.id for info in list_keys()} == expected_ids
    assert select_candidates(watermark="sglang")[0].settings.options.key_b == "2a"
    assert record_watermark(watermark="3gram").key not in expected_keys


def test_rotated_key_is_detected_but_never_served_again():
    first_key = record_watermark().key
    replacement = rotate_key()
    second_key = record_watermark().key
    assert get_selected_keys() == [second_key, first_key] != [first_key, first_key]
    assert [info.status for info in list_keys()] == ["active", "rotated"]
    retire_key(replacement.id)
    assert get_selected_keys() == [first_key]
    third_key = record_watermark().key
    assert third_key not in (first_key, second_key)
    assert restore_key(replacement.id).status == "rotated"
    assert (record_watermark().key, get_selected_keys()) == (third_key, [third_key, second_key, first_key])
    retire_key(replacement.id, delete=True)
    assert str(second_key) not in get_key_path().read_text()
    with pytest.raises(InputError, match="no watermark with that ID"):
        restore_key(replacement.id)
    record_watermark(key=5)
    with pytest.raises(InputError, match="no generated key"):
        rotate_key()


def test_key_retired_while_the_model_loads_is_not_served():
    key, settings = record_watermark().key, ServerSettings()
    assert propose_key(settings, "a-model") == key
    retire_key(1)
    assert record_served_watermark(settings, "a-model", key).key != key


def test_concurrent_servers_share_a_key_per_watermark_and_lose_no_record():
    with ThreadPoolExecutor(8) as pool:
        keys = list(pool.map(lambda index: record_watermark(f"model-{index % 4}").key, range(8)))
    assert keys[:4] == keys[4:]
    assert sorted(stored.key for stored in load_stored_watermarks()) == sorted(set(keys))


def test_model_directory_is_recorded_as_an_absolute_path(tmp_path, monkeypatch):
    (tmp_path / "weights").mkdir()
    monkeypatch.chdir(tmp_path)
    record_watermark("weights")
    assert load_stored_watermarks()[0].model == str(tmp_path / "weights")


@pytest.mark.parametrize("content", ["", "[1]", '{"format_version": 4, "key": 777}', '{"format_version": 2}'])
def test_damaged_file_is_reported_and_not_modified(content):
    get_key_path().parent.mkdir()
    get_key_path().write_text(content)
    with pytest.raises(InputError, match="is damaged") as refusal:
        record_watermark()
    assert [record_watermark(key=5).key] == get_selected_keys(key=5) == [5]
    assert get_key_path().read_text() == content
    assert "777" not in str(refusal.value).replace(str(get_key_path()), "")


def test_unwritable_file_allows_a_restart_or_a_provided_key_but_no_new_key(monkeypatch):
    key = record_watermark().key

    def raise_read_only(*_, **__):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(storage, "FileLock", raise_read_only)
    assert (record_watermark().key, record_watermark(key=5).key, get_selected_keys()) == (key, 5, [key])
    with pytest.raises(InputError, match=r"cannot store a new key.*Read-only"):
        record_watermark(watermark="keyed")


@pytest.mark.parametrize("suffix", ["", "key.json"])
def test_dangling_link_is_refused(suffix, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    monkeypatch.setenv("SMOOTHMARK_KEY_FILE", str(tmp_path / "link" / suffix))
    for operation in (record_watermark, lambda: record_watermark(key=5), select_candidates, list_keys, rotate_key):
        with pytest.raises(InputError, match="dangling symbolic link"):
            operation()
    assert not (tmp_path / "unmounted").exists()


def test_write_preserves_link_owner_and_mode(tmp_path):
    record_watermark()
    target = get_key_path().rename(tmp_path / "target.json")
    get_key_path().symlink_to(target)
    owner = (1234, 1235) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(target, *owner)
    target.chmod(0o640)
    record_watermark(watermark="keyed")
    assert get_key_path().is_symlink() and len(list_keys()) == 2
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    for path in (target, *tmp_path.glob(".*.lock")):
        assert (path.stat().st_uid, path.stat().st_gid) == owner


def test_write_removes_temporary_copies_and_no_other_file():
    install_release_file(2)
    directory = get_key_path().parent
    for name in (".key.json.tmp", "tmpab_12xyz", "backup.json"):
        shutil.copy(get_key_path(), directory / name)
    (directory / "tmpunrelate").write_text("unrelated")
    record_watermark()
    remaining = {path.name for path in directory.iterdir()} - {".key.json.lock"}
    assert remaining == {"key.json", "backup.json", "tmpunrelate"}
