"""Running a config in this process, into one folder."""

import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path

import typer

from armory_clamp._support.errors import InputError, printable
from armory_clamp.api.result import REPORT_FILE, RESULTS_FILE, check_output, write_results
from armory_clamp.api.running import run_study
from armory_clamp.evaluation.config import PLUGIN, SCENARIOS, Config, is_an_evaluation, plan_of
from armory_clamp.evaluation.loading import Host, RunOptions, load_study, run_user_init
from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import StudyResults
from armory_clamp.report.page import Run, write_report
from armory_clamp.report.terminal import print_summary, progress_display

INTERRUPTED = 130  # the exit status


def run_config(
    config: Config, output: Path, options: RunOptions, verbose: bool, workers: int | None
) -> None:
    """Write the results, report and records to `output`, and print the tables."""
    logging.getLogger("armory_clamp").setLevel(logging.DEBUG if verbose else logging.WARNING)
    scenario, output = config["scenario"], output.expanduser()
    if scenario["module"] != PLUGIN or scenario["name"] not in SCENARIOS:
        raise InputError(f"scenario: {scenario['name']} is not one of ours; use `armory run`")
    if (config.get("sysconfig") or {}).get("external_github_repo"):
        raise InputError("sysconfig: only `armory run` fetches an `external_github_repo`")
    is_evaluation = is_an_evaluation(config)
    plan = plan_of(config, scenario.get("kwargs") or {}, is_evaluation)
    plan = plan.model_copy(update={"workers": workers or plan.workers})
    check_output(output)

    def save(results: StudyResults) -> Results | StudyResults:
        shown = Results.of(results) if is_evaluation else results
        write_results(output, shown, config=config)
        if not results.complete:
            (output / REPORT_FILE).unlink(missing_ok=True)  # it told of an earlier run
        return shown

    records = (plan.records or output / "records").expanduser()
    resumes = plan.resume or is_evaluation
    try:
        with ExitStack() as stack:
            if not resumes:
                records = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            run_user_init(config)
            study = load_study(config, plan, options, records, _host(config))
            on_status = stack.enter_context(progress_display())
            outcome = run_study(study, on_status, save, draws_examples=not is_evaluation)
    except KeyboardInterrupt:
        advice = f"Run the same command to resume; finished records are in {records}."
        typer.echo(printable(f"Stopped. {advice if resumes else '`resume` is false.'}"), err=True)
        raise typer.Exit(INTERRUPTED) from None
    outcome.write_pictures(output)
    results = save(outcome.results)
    print_summary(results)
    write_report([Run(results, output)], output / REPORT_FILE)
    typer.echo(f"Results: {output / RESULTS_FILE}\nReport: {output / REPORT_FILE}")


def _host(config: Config) -> Host:
    """Armory is imported only for a config that names one of its own models or data sets."""
    if not any(config[part]["module"].startswith("armory.") for part in ("model", "dataset")):
        return Host()
    from armory_clamp.plugin.host import armorys_host

    return armorys_host(outside_armory=True)
