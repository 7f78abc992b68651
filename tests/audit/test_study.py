"""A study with real models, from its settings to its report in a browser."""

import json
import tomllib

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from typer.testing import CliRunner

from smoothmark.cli import app
from smoothmark_audit.api import audit
from smoothmark_audit.config import parse_study
from smoothmark_audit.presets import load_preset
from smoothmark_audit.study import run_study
from smoothmark_shared.errors import InputError
from support import REFERENCE, TARGET, build_tiny_study, create_tiny_checkpoint, require_program

MARKUP = '=1+1 <script>document.title="owned"</script><img src=x onerror=alert(1)> $\\frac{$ {{7*7}}'
COUNT_OVERFLOWING_TABLES = (
    "[...document.querySelectorAll('.table-container')].filter(e => e.scrollWidth > e.clientWidth + 1).length"
)
KEY = 4481891911369680483


@pytest.fixture(scope="module")
def finished_audit(tmp_path_factory):
    directory = tmp_path_factory.mktemp("audit")
    (directory / "prompts.txt").write_text(
        f"{MARKUP}\nThe harbour was\nNobody knew that\nIn the spring\nHer plan was\nA map"
    )
    study = build_tiny_study(
        TARGET, reference=REFERENCE, title=MARKUP, name=MARKUP, prompts=str(directory / "prompts.txt")
    )
    sources = ["calibrated", "watermarked", "unwatermarked", "reference"]
    edit_settings = {"edits": ["delete", "homoglyphs"], "prefixes": 16, "inference_prefixes": [1, 16], "cache_mb": 128}
    edit_settings["false_positive_rate"] = 0.01  # Texts of 64 tokens are too short for the default rate.
    return directory / "out", audit(
        study | edit_settings, sources=sources, key=KEY, show_samples=True, out=directory / "out"
    )


def test_the_watermark_is_detected_then_removed(finished_audit):
    output_directory, results = finished_audit
    sources = {
        source["name"]: source for source in json.loads((output_directory / "results.json").read_text())["sources"]
    }
    assert sources["watermarked"]["excess_z"] > 3 > 1.5 > abs(sources["calibrated"]["excess_z"])
    assert sources["reference"]["target_share"] < 0 < 0.5 < sources["calibrated"]["target_share"]
    assert (sources["unwatermarked"]["kl"], sources["unwatermarked"]["queries"]) == (pytest.approx(0, abs=1e-6), 0)
    assert [answer.outcome for answer in results.answers[:2]] == ["found", "rarely"]
    (scenario,) = results.settings
    first, last = (estimate.value for estimate in scenario.inference.auc["standard"])
    assert first < last > 0.95
    assert scenario.lengths[0].flagged.value < scenario.lengths[-1].flagged.value
    light, heavy, homoglyph_edit, _ = scenario.edits
    assert light.meaning_kept.value > heavy.meaning_kept.value
    assert homoglyph_edit.flagged.value > 0.8 > 0.2 > homoglyph_edit.flagged_without_cleaning.value
    assert len(results.revisions[TARGET]) == 40
    assert not any(str(KEY).encode() in path.read_bytes() for path in output_directory.rglob("*") if path.is_file())


def test_exported_tables_and_plots_match_the_results(finished_audit):
    output_directory, results = finished_audit
    texts = pd.read_csv(output_directory / "per_text.csv")
    assert texts.groupby("source")["excess_z"].mean()["calibrated"] == pytest.approx(results.sources[0].excess_z)
    assert texts["flagged"].astype("boolean").groupby(texts["source"]).mean()["watermarked"] == results.sources[1].ppr
    assert len(texts) == 6 * (4 + 4)
    assert set(texts["setting"]) == {f"'{MARKUP}"}
    table = pd.read_csv(output_directory / "tables/sources.csv").set_index("Source")
    assert table.loc["watermarked", "Excess z low"] == pytest.approx(results.sources[1].intervals["excess_z"].low)
    assert r"100\%" in (output_directory / "tables/sources.tex").read_text()
    for directory, (first, second) in {"tables": ("csv", "tex"), "figures": ("svg", "pdf")}.items():
        stems = [
            {path.stem for path in (output_directory / directory).glob(f"*.{extension}")}
            for extension in (first, second)
        ]
        assert stems[0] == stems[1] >= {"length", "human", "edits", "removal"}


def test_report_renders_on_screen_and_in_print_without_executing_markup(finished_audit):
    output_directory, results = finished_audit
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        browser = playwright.chromium.launch(executable_path=require_program("chromium"), args=flags)
        page, requested = browser.new_page(offline=True), []
        page.on("request", lambda request: requested.append(request.url))
        page.goto((output_directory / "report.html").as_uri())
        assert page.locator(".answer").all_text_contents() == [answer.sentence for answer in results.answers]
        assert page.title() == page.locator(".prompt").first.text_content() == MARKUP
        assert page.locator("script, img:not([src^='data:'])").count() == 0
        assert page.evaluate("[...document.querySelectorAll('.question img')].filter(i => i.naturalWidth).length") == 4
        assert min(page.locator(".green").count(), page.locator(".red").count()) > 50
        assert "Keep it as private as the key" in page.inner_text("body")
        assert TARGET in page.inner_text("header")
        assert page.locator("main > section").first.locator(".command").inner_text() == results.guard.command
        assert tomllib.loads(page.inner_text(".policy")) == tomllib.loads(results.guard.policy)
        terms = set(page.locator(".explanations dt").all_text_contents())
        assert terms >= {"calibrated", "delete", "Edit rate", "Cost", "Perplexity", "AUC", "Paper's z", "Detector's z"}
        for media, width in (("screen", 1366), ("screen", 900), ("screen", 375), ("print", 688)):
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(COUNT_OVERFLOWING_TABLES) == 0
            assert page.locator(".policy").is_visible()
            assert page.locator(".command").bounding_box()["y"] < 800
        assert (
            page.locator("td small").first.evaluate("element => parseFloat(getComputedStyle(element).fontSize)") >= 10
        )
        assert [url for url in requested if not url.startswith(("file:", "data:"))] == []
        browser.close()


def test_a_gate_sets_the_exit_status(finished_audit, tmp_path):
    arguments = ["report", str(finished_audit[0]), "--out", str(tmp_path), "--fail-on", "false-positives,not-tested"]
    result = CliRunner().invoke(app, arguments)
    assert (result.exit_code, result.stderr.count("Failed on")) == (3, 1)
    assert "Can it be forged? Not tested" in result.stderr
    assert "6. What should I change?" in result.stdout


@pytest.mark.parametrize(
    ("preset", "family"), [("table1-paper", "opt"), pytest.param("table2-paper", "llama", marks=pytest.mark.slow)]
)
def test_paper_presets_run_on_their_model_families(preset, family, tmp_path):
    families = {"target": family, "reference": family, "oracle": "mistral"}
    names = {role: create_tiny_checkpoint(family_name, tmp_path / role) for role, family_name in families.items()}
    document = load_preset(preset)
    document["settings"] = document["settings"][:1]
    sizes = {"texts": 3, "threshold_texts": 110, "max_tokens": 64, "prefixes": 8, "ignore_eos": True, "cache_mb": 64}
    results = run_study(parse_study(document, names | sizes | {"kl_positions": 8, "key": KEY}), tmp_path / "out")
    assert all(source.status == "complete" and source.oracle_perplexity > 1 for source in results.sources)
    assert results.settings[0].threshold.basis == "unwatermarked"
    assert abs(results.sources[0].excess_z) < 1.5 < results.settings[0].control.excess_z


def test_defense_study_shares_controls_and_reports_each_entrys_cost(tiny, copier, tmp_path):
    settings = [
        {"name": "open"},
        {"name": "quota", "quota": 30},
        {"name": "shut", "logprobs_mode": "off", "max_logit_bias": 0},
        {"name": "for another watermark", "watermark": "2gram"},
    ]
    study = build_tiny_study(tiny, **copier, watermarks=["unigram"], texts=12, price=2e6, settings=settings)
    results = audit(study, key=KEY, out=tmp_path)
    # The quota was reached during generation, so a smaller batch might have finished.
    assert [entry.outcome for entry in results.defences.cells] == ["removed", "inconclusive", "not tested"]
    assert results.defences.cells[0].best.cost == 2 * results.sources[0].queries
    assert results.cells_run == 1 + 2 + 3  # One control, two endpoint probes and three attacks.
    assert "held" not in (tmp_path / "report.html").read_text().lower().split()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_tokens": 300}, r"openings\.txt, line 1: .*exceed"),
        ({"sources": "calibrated,nothing"}, "unknown source 'nothing'"),
        ({"edits": ["shred"]}, "unknown edit 'shred'"),
        ({"threshold_texts": 50}, "at least 99"),
        ({"threshold_texts": 110, "false_positive_rate": 0.001}, "set threshold_texts = 0"),
        (
            {"target": None, "sources": ["unwatermarked"], "url": "http://127.0.0.1:1/v1", "key": 1},
            "needs the target's",
        ),
        ({"url": "http://127.0.0.1:1/v1", "key_repeats": 2}, "has one key"),
        ({"watermark": "none"}, "has no detector"),
        ({"watermark_config": {"kee": 1}}, "no field 'kee'"),
    ],
)
def test_invalid_setting_is_named_before_any_job_runs(tiny, tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        audit(build_tiny_study(tiny, **values), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
