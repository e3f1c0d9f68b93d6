"""One self-contained page, and the tables beside it, from one run's results or several."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import inside, write_atomically
from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import Picture, StudyResults
from armory_clamp.report.evaluation_tables import evaluation_tables, extent
from armory_clamp.report.headlines import headlines, worst_case_text
from armory_clamp.report.study_tables import comparison_table, study_tables
from armory_clamp.report.table import Table, figure

_SIGNATURE = '<meta name="generator" content="armory-clamp">'


@dataclass(frozen=True)
class Run:
    """One run's results, and the `folder` that holds the pictures that they name."""

    results: Results | StudyResults
    folder: Path

    def tables(self) -> dict[str, Table]:
        if isinstance(self.results, StudyResults):
            return study_tables(self.results)
        return evaluation_tables(self.results)

    def picture(self, picture: Picture) -> str | None:
        path = self.folder / inside(picture.file, self.folder)
        is_picture = path.suffix == ".jpg" and path.is_file() and not path.is_symlink()
        return _data_url("image/jpeg", path.read_bytes()) if is_picture else None


def write_report(runs: Sequence[Run], page: Path) -> None:
    """Write `page`, and each table as `<its stem>-tables/<name>.csv`, `.md` and `.tex`."""
    from armory_clamp.report.charts import charts  # Matplotlib would delay a run's first record

    refuse_to_replace_other_page(page)
    studies = [run.results for run in runs if isinstance(run.results, StudyResults)]
    if len(runs) > 1 and len(studies) < len(runs):
        raise InputError("only studies can be compared; `armory-clamp check` compares evaluations")
    comparison = comparison_table(studies) if len(runs) > 1 else None
    tables = {"comparison": comparison} if comparison else runs[0].tables()
    for name, table in tables.items():
        for suffix, text in (
            ("csv", table.csv()),
            ("md", table.markdown()),
            ("tex", table.latex()),
        ):
            write_atomically(
                page.with_name(f"{page.stem}-tables") / f"{name}.{suffix}", text.encode()
            )
    templates = Environment(
        loader=PackageLoader("armory_clamp.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = templates.get_template("page.html").render(
        runs=runs,
        is_study=bool(studies),
        comparison=comparison,
        charts=charts,
        data_url=_data_url,
        extent=extent,
        figure=figure,
        headlines=headlines,
        worst_case_text=worst_case_text,
    )
    write_atomically(page, html.encode())


def refuse_to_replace_other_page(page: Path) -> None:
    """Raise an `InputError` if `page` exists, and is not a report of ours."""
    if page.exists() and not (page.is_file() and _SIGNATURE.encode() in page.read_bytes()):
        raise InputError(f"{page}: exists and is not a report; choose another name")


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
