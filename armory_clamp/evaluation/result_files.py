"""Results files, which have the envelope that Armory gives its own."""

from pathlib import Path
from typing import Any

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import read_json
from armory_clamp._support.settings import parse
from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import StudyResults


def find_results(path: Path) -> Path:
    """`path` itself, or its `results.json`, or the one results file in it or its runs' folders."""
    if not path.is_dir():
        return path
    if (path / "results.json").is_file():
        return path / "results.json"
    found = sorted(path.glob("*.json")) or sorted(path.glob("*/*.json"))
    if len(found) != 1:
        # Taking the newest would pass an old run for one that never started.
        raise InputError(f"{path}: holds {len(found)} results files; name one")
    return found[0]


def read_results(path: Path) -> Results | StudyResults:
    """Those in a results file of any release."""
    stored = read_json(path)
    results = stored.get("results") if isinstance(stored, dict) else None
    if isinstance(results, dict) and "study" in results:
        return parse(StudyResults, results["study"], path)
    if isinstance(results, dict) and "armory_clamp" in results:
        return parse(Results, results["armory_clamp"], path)
    raise InputError(f"{path}: holds no results of an armory_clamp scenario")


def stored_form(results: Results | StudyResults) -> dict[str, Any]:
    """What goes under `results` in a results file."""
    key = "study" if isinstance(results, StudyResults) else "armory_clamp"
    return {"complete": results.complete, key: results.model_dump(mode="json")}
