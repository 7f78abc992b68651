"""The guard policy's TOML file."""

import pytest

from smoothmark_server.guard import GuardPolicy
from smoothmark_server.policy import ApiPolicy
from smoothmark_shared.errors import InputError

pytestmark = pytest.mark.quick


def test_policy_round_trips_through_toml(tmp_path):
    policy = GuardPolicy(no_continue=False, throttle=0.5, allow_fields=('a"\n',), allow_routes=("GET /version",))
    policy.write_file(tmp_path / "guard.toml")
    assert GuardPolicy.from_file(tmp_path / "guard.toml") == policy


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_omitted_settings_keep_their_defaults(tmp_path, encoding):
    (path := tmp_path / "guard.toml").write_text("\r\nMax-Logit-Bias = 3\r\n", encoding)
    assert GuardPolicy.from_file(path) == GuardPolicy(max_logit_bias=3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("chat_onyl = true", "chat_onyl: not supported"),
        ("chat_only = yes", "not valid TOML"),
        ("chat_only = true\nchat-only = false", "twice"),
        ("format_version = 9", "format version 9"),
        ('allow_routes = ["/tokenize"]', "allow_routes"),
        ("min_top_p = nan", "min_top_p"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, text, cause):
    (path := tmp_path / "guard.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        GuardPolicy.from_file(path)


def test_server_rules_convert_to_a_policy():
    policy = GuardPolicy.from_server_rules(ApiPolicy(logprobs_mode="off", min_reply_tokens=9))
    assert (policy.allow_logprobs, policy.min_reply_tokens, policy.no_continue) == (False, 9, False)
