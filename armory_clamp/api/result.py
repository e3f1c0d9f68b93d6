"""What an audit returns."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import write_atomically
from armory_clamp.evaluation.result_files import read_results, stored_form
from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import CLEAN, Finding, StudyResults
from armory_clamp.report.page import Run, refuse_to_replace_other_page, write_report
from armory_clamp.report.terminal import summary_text

if TYPE_CHECKING:
    import pandas

RESULTS_FILE, REPORT_FILE = "results.json", "report.html"


@dataclass(frozen=True)
class WorstCase:
    """One defense's verdict in one threat model.

    map: the lowest mAP that the attacks reached. A stronger attack may go lower.
    clean_map: its mAP without a patch.
    interval: 95% of draws of whole scenes, or None if there are too few.
    certified_map: an mAP that no RGB can take it below, given the depth, if the defense proves one.
    detection_rate: for an alarm, the least share of frames in which it caught an attack.
    set_by: the attack, or "each frame's worst".
    inconclusive: why `map` says little, such as attacks that were too weak. Empty if it stands.
    not_tried: what an attacker could do that these attacks did not.
    findings: further reasons to doubt the figure.
    """

    defense: str
    threat: str
    map: float | None
    clean_map: float | None
    interval: tuple[float, float] | None
    certified_map: float | None
    detection_rate: float | None
    set_by: str
    inconclusive: list[str]
    not_tried: list[str]
    findings: list[Finding]


@dataclass(frozen=True, repr=False)
class AuditResult:
    """`results` holds every figure, as stored; `pictures` the report's, by their file names.

    Printing it gives the tables that the command prints.
    """

    results: StudyResults
    pictures: dict[str, bytes] = field(default_factory=dict)

    def __repr__(self) -> str:
        return summary_text(self.results)

    def worst_case(self, defense: str, threat: str | None = None) -> WorstCase:
        """Of a defense, or of "none", in the threat model that `threat` names.

        By default it is the worst of those that leave depth alone, if there are any.
        """
        verdicts = self.results.verdicts
        own = [each for each in verdicts if each.defense == defense]
        if not own:
            known = sorted({each.defense for each in verdicts})
            raise InputError(f"no verdict for the defense {defense!r}; there is one for {known}")
        if not (chosen := [each for each in own if threat in (None, each.threat)]):
            raise InputError(f"no threat model {threat!r}; choose from {[v.threat for v in own]}")
        moving = {attack.threat for attack in self.results.attacks if attack.moves_depth}
        verdict = min(
            chosen, key=lambda v: (v.threat in moving, v.metrics.map or 0, bool(v.within))
        )
        clean = self.results.cell(defense, CLEAN)
        return WorstCase(
            **verdict.model_dump(include={*WorstCase.__dataclass_fields__}),
            map=verdict.metrics.map,
            clean_map=clean.metrics.map if clean else None,
            findings=[each for each in self.results.findings if each.defense == defense],
        )

    def to_dataframe(self) -> pandas.DataFrame:
        """A row for each defense and attack, with its metrics and each class's AP."""
        import pandas

        threats = {attack.name: attack.threat for attack in self.results.attacks}
        rows = [
            {"defense": cell.defense, "attack": cell.attack, "threat": threats.get(cell.attack)}
            | {"loss": ", ".join(cell.course.loss_names) if cell.course else None}
            | cell.metrics.model_dump(exclude={"ap_per_class"})
            | dict(zip(("map_low", "map_high"), cell.interval or (None, None), strict=True))
            | cell.model_dump(include={"frames", "damage", "success_rate", "alarm_rate"})
            | {f"ap_{name}": ap for name, ap in cell.metrics.ap_per_class.items()}
            for cell in self.results.cells
        ]
        return pandas.DataFrame(rows)

    def save(self, folder: str | Path) -> Path:
        """Write `results.json`, `report.html`, its tables and its pictures. Returns the report."""
        folder = Path(folder).expanduser()
        check_output(folder)
        self.write_pictures(folder)
        write_results(folder, self.results)
        write_report([Run(self.results, folder)], folder / REPORT_FILE)
        return folder / REPORT_FILE

    def write_pictures(self, folder: Path) -> None:
        for name, content in self.pictures.items():
            write_atomically(folder / name, content)


def check_output(folder: Path) -> None:
    """Refuse a folder in which saving would replace anything but an earlier run's files."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file; name a folder for the results")
    refuse_to_replace_other_page(folder / REPORT_FILE)
    if (folder / RESULTS_FILE).exists():
        try:
            read_results(folder / RESULTS_FILE)
        except InputError:
            raise InputError(f"{folder / RESULTS_FILE}: is not ours; name another folder") from None
    elif (folder / "pictures").exists():
        raise InputError(f"{folder / 'pictures'}: is not ours; name another folder")


def write_results(folder: Path, results: Results | StudyResults, **envelope: Any) -> None:
    """Write `folder/results.json`, in the form of Armory's results files."""
    text = json.dumps(envelope | {"results": stored_form(results)}, indent=2, default=str)
    write_atomically(folder / RESULTS_FILE, text.encode())
