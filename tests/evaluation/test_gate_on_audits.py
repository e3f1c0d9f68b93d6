"""`check` on the results of real audits: what must fail, though every old figure holds."""

import json
from dataclasses import replace

import numpy as np
import pytest

from armory_clamp.api.result import write_results
from armory_clamp.evaluation.results import Results
from armory_clamp.evaluation.study_results import Finding
from armory_clamp.frame import Objects
from tests.helpers import defined, quick_audit

LARGE = [{"size": 64}]


@pytest.fixture(scope="module")
def audit(streets, tmp_path_factory):
    blur, records = {"blur": defined("Blur").Blur()}, tmp_path_factory.mktemp("records")

    def audit(attacks=("noise",), frames=streets[1:2], defenses=blur):
        return quick_audit(
            frames, defenses, attacks, threats=LARGE, steps=10, records=records
        ).results

    return audit


@pytest.fixture
def check(run, tmp_path, capsys):
    """The status and output of `check` on `results`, against a baseline made from `before`."""

    def check(results, before, version=2):
        write_results(tmp_path / "before", before)
        write_results(tmp_path / "after", results)
        assert run("check before baseline.json --update") == 0
        if version == 1:
            stored = json.loads((tmp_path / "baseline.json").read_text())
            del stored["data"], stored["findings"]
            stored["cells"] = {k: v for k, v in stored["cells"].items() if "worst case" not in k}
            (tmp_path / "baseline.json").write_text(json.dumps(stored | {"version": 1}))
        return run("check after baseline.json"), capsys.readouterr().out

    return check


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("threat", [{}, {"threat": {"size": 72}}], ids=["same", "new threat"])
def test_a_new_attack_that_lowers_the_worst_case_fails(audit, check, version, threat):
    before, after = audit(), audit({"noise": "noise", "new": {"like": "coarse"} | threat})
    assert before.cell("blur", "noise") == after.cell("blur", "noise")
    assert check(before, before, version)[0] == 0
    status, printed = check(after, before, version)
    assert (status, "a new worst case" in printed) == (1, True)


def test_so_it_does_where_there_is_no_defense(audit, check):
    after = audit(
        {"noise": "noise", "new": {"like": "coarse", "threat": {"size": 72}}}, defenses={}
    )
    status, printed = check(after, audit(defenses={}))
    assert (status, "a new worst case" in printed) == (1, True)


def test_a_verdict_that_turns_inconclusive_fails(audit, check):
    after = audit()
    sure = [each.model_copy(update={"inconclusive": []}) for each in after.verdicts]
    status, printed = check(after, after.model_copy(update={"verdicts": sure}))
    assert (status, "inconclusive" in printed) == (1, True)


def test_a_new_attack_that_does_nothing_passes(audit, check):
    assert check(audit({"noise": "noise", "again": "noise"}), audit())[0] == 0


def test_a_worst_case_that_falls_alone_fails(audit, check):
    before = audit()
    verdicts = [
        each.model_copy(update={"metrics": each.metrics.model_copy(update={"map": 0.3})})
        for each in before.verdicts
    ]
    status, printed = check(before.model_copy(update={"verdicts": verdicts}), before)
    assert (status, "worst case under" in printed) == (1, True)


@pytest.mark.parametrize("figure", ["certified_map", "detection_rate"])
def test_a_lost_certificate_or_alarm_fails(audit, check, figure):
    after = audit()
    verdicts = [each.model_copy(update={figure: 0.5}) for each in after.verdicts]
    status, printed = check(after, after.model_copy(update={"verdicts": verdicts}))
    assert (status, figure in printed) == (1, True)


def test_a_new_finding_fails_and_one_that_is_gone_does_not(audit, check):
    plain, finding = audit(), Finding(defense="blur", kind="zero gradients", sign="", advice="")
    masked = plain.model_copy(update={"findings": [*plain.findings, finding]})
    status, printed = check(masked, plain)
    assert (status, "new finding" in printed) == (1, True)
    assert check(plain, masked)[0] == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda frame, other: replace(other, name=frame.name),
        lambda frame, other: replace(frame, rgb=np.minimum(frame.rgb, 250) + 5),
        lambda frame, other: replace(frame, depth=other.depth),
        lambda frame, other: replace(frame, site=other.site),
        lambda frame, other: replace(
            frame, objects=Objects(frame.objects.boxes[1:], frame.objects.labels[1:])
        ),
    ],
    ids=["frames", "pixels", "depth", "sites", "labels"],
)
def test_a_baseline_from_other_data_fails(audit, check, streets, change):
    before, after = audit([]), audit([], [change(*streets[1:3])])
    for pair in ((after, before), (Results.of(after), Results.of(before))):
        status, printed = check(*pair)
        assert (status, "other frames, labels or sites" in " ".join(printed.split())) == (1, True)
