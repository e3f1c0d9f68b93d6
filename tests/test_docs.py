import json
import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

from armory_clamp._support.errors import InputError
from armory_clamp.defenses import DistributionClamp
from tests.helpers import examples

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(("page", "result"), [("defense", "defended"), ("attacks", "x_adv")])
def test_examples_run(page, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = examples(f"docs/{page}.md", "python")
    names = {}
    exec(code, names)
    assert names[result].shape == names["x"].shape
    assert (names[result] != names["x"]).any()


def test_the_notebook_runs_and_its_attack_does_harm(tmp_path):
    notebook = nbformat.read(ROOT / "docs/first-audit.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    clean, worst = re.search(r"falls from (\d\.\d+) to (\d\.\d+)", str(notebook)).groups()
    assert float(worst) < float(clean)
    assert (tmp_path / "out/report.html").is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / (file or page.name)).read_text("latin-1"), re.M
        )
        assert not anchor or anchor in [
            re.sub(r"[`',:]", "", h).lower().replace(" ", "-") for h in headings
        ]


def test_the_manuals_own_constraint_runs_by_its_dotted_path(tmp_path, monkeypatch):
    page = (ROOT / "docs/extending.md").read_text()
    (tmp_path / "my_constraint.py").write_text(examples("docs/extending.md", "python")[-1])
    monkeypatch.syspath_prepend(tmp_path)
    defense = DistributionClamp(
        constraints=json.loads(re.search(r'"constraints": (.*\])', page)[1])
    )
    x = np.uint8([240, 241]).repeat(3).reshape(1, 1, 2, 3)
    assert defense(x)[0].ravel().tolist() == [240] * 3 + [0] * 3
    with pytest.raises(InputError, match="cannot store"):
        defense.profile.save(tmp_path / "p.json")
