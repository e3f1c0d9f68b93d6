import csv
import json
import shutil
import sys

import pytest
from PIL import Image
from typer.testing import CliRunner

from armory_clamp.cli import app
from tests.helpers import examples
from tests.plugin.conftest import SCENARIOS

PLANTED = """
import torch
from art.defences.preprocessor.preprocessor import PreprocessorPyTorch

class Masking(PreprocessorPyTorch):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x, y=None):
        if self.how == "zero":
            return (x * 127).round() / 127, y
        if self.how == "detached":
            return x.detach(), y
        if self.how == "shattered":
            return x + torch.sin(x * 3600) / 500, y
        return 2 * x.detach() - x, y
"""
HOSTILE = '=1+1 <img src=x onerror="document.title=1"> $a_b$ | \\x'


@pytest.fixture
def audit(monkeypatch, tmp_path):
    """The shipped audit, on one small frame."""
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((SCENARIOS / "audit.json").read_text())
    config["dataset"] |= {"size": 1, "train_size": 2, "width": 320, "height": 240}
    config["scenario"]["kwargs"] |= {"max_iter": 10, "threats": [{"size": 64}]}
    return config


def test_planted_masking_is_caught_and_then_broken(audit, evaluate, tmp_path):
    (tmp_path / "planted.py").write_text(PLANTED)
    expected = {
        "zero": "zero gradients",
        "detached": "zero gradients",
        "shattered": "unstable gradients",
        "reversed": "white box outdone",
    }
    defenses = {
        how: {"module": "planted", "name": "Masking", "kwargs": {"how": how}} for how in expected
    }
    defenses |= {"none": None, "oracle": {"module": "armory_clamp.baselines", "name": "Oracle"}}
    audit["scenario"]["kwargs"] |= {
        "defenses": defenses,
        "attacks": ["noise", "transfer", "colour"],
    }
    study = evaluate(audit)["study"]
    found = {(finding["defense"], finding["kind"]) for finding in study["findings"]}
    assert found == {*expected.items(), ("oracle", "zero gradients"), ("oracle", "erased patch")}
    added = {each["defense"]: each["most_hallucinations"] for each in study["verdicts"]}
    assert min(added[how] for how in expected) >= 0.8 * added["none"] > added["oracle"] + 3
    white = {c["defense"]: c["damage"] for c in study["cells"] if c["attack"] == "colour"}
    assert min(white["zero"], white["detached"], white["shattered"]) > 0.7 * white["none"]


def test_the_manuals_own_defense_is_audited_by_a_config_change(audit, evaluate, tmp_path):
    code, section = (examples("docs/extending.md", kind)[0] for kind in ("python", "json"))
    assert len(code.splitlines()) <= 10
    (tmp_path / "my_defense.py").write_text(code)
    sys.modules.pop("my_defense", None)
    audit["scenario"]["kwargs"] |= {"defenses": {}, "attacks": ["noise", "grey"]}
    (verdict,) = evaluate(audit | json.loads(f"{{{section}}}"))["study"]["verdicts"]
    assert verdict["defense"] == "Blur"
    assert verdict["most_hallucinations"] >= 3


def test_the_report_in_a_browser_and_its_tables(audit, evaluate, private_home):
    plan = audit["scenario"]["kwargs"]
    audit["dataset"]["size"] = 2
    plan |= {"title": HOSTILE, "max_iter": 2, "threats": [{"size": 30}, {"size": 70}]}
    plan["defenses"] = {HOSTILE: plan["defenses"]["default"]}
    plan["attacks"] = {
        HOSTILE: "transfer",
        "one for all": {"like": "universal", "threat": {"turn": 45}},
    }
    evaluate(audit)
    (page,) = private_home.glob(".armory/outputs/*/report.html")
    assert Image.open(page.parent / "pictures/universal-1.png").size == (100, 100)
    tables = page.with_name("report-tables")
    assert list(csv.reader((tables / "verdicts.csv").open()))[-1][0] == f"'{HOSTILE}"
    assert r"\<img" in (tables / "verdicts.md").read_text()
    assert r"\$a\_b\$ \textbar{} \textbackslash{}x" in (tables / "matrix.tex").read_text()

    written = page.read_bytes()
    page.unlink()
    assert CliRunner().invoke(app, ["report", str(page.parent)]).exit_code == 0
    assert page.read_bytes() == written
    CliRunner().invoke(app, ["report", str(page.parent), str(page.parent)])
    assert "| Run 1 | Run 2 |" in (page.cwd() / "comparison-tables/comparison.md").read_text()
    refused = CliRunner().invoke(app, ["report", str(page.parent), "-o", "run0.json"])
    assert "is not a report" in str(refused.exception)

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("the rest needs Chromium on the path")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        tab, asked = browser.new_page(viewport={"width": 375, "height": 700}, offline=True), []
        tab.on("request", lambda request: asked.append(request.url))
        tab.goto(page.as_uri())
        assert asked == [page.as_uri()]
        assert tab.title() == tab.inner_text("h1") == HOSTILE
        assert tab.locator("h2").all_inner_texts()[:7] == [
            "Verdict",
            "Diagnostics",
            "Defenses against attacks",
            "Clean against robust mAP",
            "Robustness against patch size",
            "Loss and damage by step",
            "The worst frames",
        ]
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert tab.evaluate("document.documentElement.scrollWidth") <= 375
