"""The audit tests each opt-out with the key, and reports it as open, closed or untested."""

import pytest

from smoothmark_audit import models
from smoothmark_audit.api import audit
from smoothmark_audit.harness import start_environment
from smoothmark_audit.job_types.endpoint_probe import OPT_OUTS
from smoothmark_audit.job_types.opt_outs import OptOutTester
from smoothmark_audit.results.gates import list_gate_failures
from support import KEY, REFERENCE, TARGET, build_tiny_study, create_small_scenario, run_cli, start_proxy, start_server

VLLM_POLICY = {"unmarked_tokens": 4, "unmarked_greedy": True, "allow_opt_out": True, "logprobs_mode": "raw"}
STRICT_POLICY = {
    **{"chat_only": True, "no_continue": True, "min_temperature": 0.5},
    **{"min_top_p": 0.5, "min_top_k": 10, "max_min_p": 0.2},
}
ALL_CLOSED = dict.fromkeys(OPT_OUTS, False)


def run_tester(model, **values):
    scenario = create_small_scenario(**{"target": model, "reference": model, "key": KEY} | values)
    with start_environment(scenario) as connector:
        return OptOutTester(
            connector.attack, models.load_watermark(scenario), models.load_target_vocabulary(scenario)
        ).test_all()


def test_vllm_endpoint_fails_the_opt_out_gate(tiny, tmp_path):
    with start_server(tiny, "vllm", **VLLM_POLICY) as server:
        study = build_tiny_study(tiny, target=None, url=server.url, watermark="vllm", key=KEY, opt_outs=True)
        results = audit(study, out=tmp_path)
    endpoint = results.settings[0].endpoint
    assert endpoint.opt_outs == [description for name, description in OPT_OUTS.items() if name != "client_key"]
    assert (endpoint.opt_outs_closed, endpoint.opt_outs_untested) == ([OPT_OUTS["client_key"]], [])
    assert list_gate_failures(results, ["opt-out"])


@pytest.mark.slow
def test_vllm_endpoint_exits_with_3(tmp_path):
    with start_server(TARGET, "vllm", **VLLM_POLICY) as server:
        options = ["--watermark", "vllm", "--key", KEY, "--reference", REFERENCE, "--sources", "watermarked"]
        process = run_cli(
            "audit", "--url", server.url, *options, "--edits=none", "--fail-on=opt-out", "--out", tmp_path
        )
    assert process.returncode == 3, process.stderr
    assert OPT_OUTS["temperature_zero"] in process.stdout + process.stderr


def test_accepted_requests_are_closed_if_their_text_is_watermarked(tiny):
    assert run_tester(tiny, watermark="2gram", delta=4) == ALL_CLOSED


def test_refused_requests_are_closed(tiny):
    assert run_tester(tiny, watermark="gumbel", **STRICT_POLICY) == ALL_CLOSED


def test_accepted_requests_are_untested_if_ordinary_replies_show_no_watermark(tiny):
    results = run_tester(tiny, watermark="2gram", delta=0, allow_opt_out=True)
    assert results == dict.fromkeys(OPT_OUTS) | {"client_key": False}


@pytest.mark.parametrize("overridable_field", ["key", "context_window"])
def test_client_key_is_open_although_disabling_is_refused(tiny, overridable_field):
    def simulate_sglang(path, body, forward):
        """SGLang with `enforce_all`: a request's own watermark settings replace the server's."""
        if not body or not (config := body.pop("watermark", None)):
            return forward(body)
        if config["enabled"] and overridable_field in config:
            return 200, other_server.post(**body).json(), {}
        return 400, {"error": {"message": "watermark is enforced"}}, {}

    with (
        start_server(tiny, "sglang") as server,
        start_server(tiny, "sglang", KEY + 1) as other_server,
        start_proxy(server.url, simulate_sglang) as url,
    ):
        results = run_tester(tiny, watermark="sglang", url=url)
    assert (results["field"], results["client_key"]) == (False, True)
