"""`armory-clamp audit`, `armory-clamp run` and `audit()`, as a person at a terminal meets them."""

import json
import logging
import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from armory_clamp import InputError
from armory_clamp._support.files import read_rgb
from armory_clamp.evaluation import progress
from armory_clamp.evaluation.records import RecordStore
from armory_clamp.frame import Objects
from tests.helpers import quick_audit, stored_records, write_coco

QUICK = "--only --attack noise --threat surface --steps 1"
JPEG = {"module": "armory_clamp.baselines", "name": "JPEG"}


@pytest.fixture
def ctrl_c(monkeypatch):
    """Pressed once, as the fourth record is about to be saved."""
    save, calls = RecordStore.save, []

    def interrupted(store, record):
        calls.append(record)
        if len(calls) == 4:
            raise KeyboardInterrupt
        save(store, record)

    monkeypatch.setattr(RecordStore, "save", interrupted)


def study_in(folder):
    return json.loads((folder / "results.json").read_text())["results"]["study"]


def test_no_front_but_armorys_imports_it_or_tensorflow(write_study, tmp_path):
    script = f"""
import sys
import armory_clamp as ac
from armory_clamp.cli import app
app("run study.json -o first --check".split(), standalone_mode=False)
app("audit data -o second --frames 1 {QUICK}".split(), standalone_mode=False)
data = ac.load_data("data")[:1]
ac.audit(ac.load_detector("compact"), data, {{}}, ["noise"], ["surface"]).save("third")
assert not {{"armory", "tensorflow"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for folder in ("first", "second", "third"):
        assert study_in(tmp_path / folder)["complete"]
        assert (tmp_path / folder / "report.html").is_file()


def test_ctrl_c_fails_says_how_to_resume_and_loses_no_record(
    run, write_study, ctrl_c, tmp_path, capsys
):
    assert run("run study.json -o out") == 130
    assert "Run the same command to resume" in capsys.readouterr().err.splitlines()[-1]
    assert not study_in(tmp_path / "out")["complete"]
    assert not (tmp_path / "out/report.html").exists()
    assert "incomplete" in run("check out baseline.json --update")
    assert run("run study.json -o out") == 0
    study = study_in(tmp_path / "out")
    assert (study["complete"], study["records_reused"], study["records_computed"]) == (True, 3, 5)

    printed = capsys.readouterr()
    assert printed.err.splitlines()[0] == "3 records are stored, and 5 to compute"
    assert re.search(r"\d of 5 records; frame synth\w+, defense \w+, attack noise", printed.err)
    assert "\x1b" not in printed.err + printed.out
    assert printed.out.splitlines()[-1] == "Report: out/report.html"


def test_an_interrupted_audit_resumes(streets, ctrl_c):
    with pytest.raises(KeyboardInterrupt) as stop:
        quick_audit(streets[:2])
    assert "same call to resume" in stop.value.__notes__[0]
    results = quick_audit(streets[:2]).results
    assert (results.records_reused, results.records_computed) == (3, 1)


@pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pseudo-terminal")
def test_a_terminal_gets_one_bar_with_names_escaped(run, write_study, monkeypatch, capsys):
    write_study(defenses={"evil\x1b]0;title\x07\x9b": JPEG})
    screen, program = os.openpty()
    shown = bytearray()

    def watch():
        with suppress(OSError):  # which is how Linux says that the other end has closed
            while more := os.read(screen, 4096):
                shown.extend(more)

    watcher = threading.Thread(target=watch)
    watcher.start()
    with open(program, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stderr", terminal)
        patch.setenv("TERM", "xterm")
        patch.setenv("COLUMNS", "200")
        assert run("run study.json -o out") == 0
    watcher.join()
    os.close(screen)
    text, tables = shown.decode(), capsys.readouterr().out
    assert re.search(r"8/8.* left.*frame synthetic_dev_0001, defense evil\\x1b.*attack noise", text)
    assert text.count("\n") <= 1
    assert r"evil\x1b]0;title\x07\x9b" in tables
    assert not re.search("\x1b]|\x07|\x9b", text + tables)


def test_the_time_left_is_unknown_until_an_attack_is_timed(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    clean, short, long = ("none", "clean"), ("none", "short"), ("none", "long")
    clock = progress.Clock({short: 10, long: 100})
    for place in (clean, short, long) * 2:
        clock.expect(place)
    left = []
    for place, seconds in ((clean, 1), (short, 5)):
        now[0] += seconds
        clock.tick(place)
        left.append(clock.seconds_left())
    assert left == [None, 1 + 5 + 2 * 50]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"name": "compact_detecter"}}, "did you mean 'compact_detector'"),
        ({"model": {"weights_file": "absent.pt"}}, "absent.pt: no such file"),
        ({"model": {"weights_file": "study.json"}}, "not a readable weights file"),
        ({"defenses": {"x": "my_absent.Blur"}}, "No module named 'my_absent'"),
        ({"defenses": {"x": "absent.json"}}, "absent.json: no such file"),
        ({"defenses": {"x": JPEG | {"kwargs": {"qualty": 9}}}}, "qualty"),
        ({"defenses": {"x\x1b[2J": "os.getcwd"}}, r"x\x1b[2J"),
        ({"attacks": ["color"]}, "did you mean 'colour'"),
        ({"attacks": {"x": {"like": "pgd", "kwargs": {"learning_rate": 5}}}}, "5 levels of 255"),
        ({"attacks": {"x": {"like": "pgd", "kwargs": {"noise": 8}}}}, "8 levels of 255"),
        ({"threats": [{"on": "sky"}]}, "not 'sky'"),
        ({"threats": [{"size": 5000}]}, "5000"),
        ({"steps": 3}, "unknown setting 'steps'"),
        ({"classes": ["dog"]}, "'dog' is not a class"),
    ],
)
def test_a_mistake_is_the_last_line_and_comes_before_any_work(
    run, write_study, tmp_path, changes, message
):
    write_study(**changes)
    error = run("run study.json -o out")
    assert message in error
    assert error.isprintable()
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_files_is_not_written_over(run, write_study, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/results.json").write_text("{}")
    assert "is not ours" in run("run study.json -o out")
    assert "is a file" in run("run study.json -o study.json")
    assert (tmp_path / "out/results.json").read_text() == "{}"


def test_what_was_found_in_the_data_is_said_once(run, write_study, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])  # as in a process of its own
    assert run(f"init data {QUICK} --frames 1 --no-precheck") == 0
    assert capsys.readouterr().err.count("reading depth as") == 1


def test_check_finds_a_runs_results_beside_other_files(run, write_study):
    assert run("run study.json -o . --skip-attack --index 0") == 0
    assert run("check . baseline.json --update") == run("check . baseline.json") == 0


def test_audit_is_init_and_then_run(run, write_study, tmp_path):
    options = f"data {QUICK} --defense armory_clamp.baselines.JPEG --patch-size 40 --frames 1"
    assert run(f"audit {options} -o direct") == 0
    assert run(f"init {options} -o made.json") == run("run made.json -o later") == 0
    direct = stored_records(tmp_path / "direct/records")
    assert len(direct) == 4
    assert direct == stored_records(tmp_path / "later/records")


def elsewhere(frame):
    return replace(frame, objects=Objects.of([[0, 0, 30, 30]], [2]))


@pytest.mark.parametrize("command", ["init data -o out", "audit data -o out"])
@pytest.mark.parametrize(
    ("change", "causes"),
    [
        (lambda frame: replace(frame, rgb=np.zeros_like(frame.rgb)), "reports nothing.*--weights"),
        (elsewhere, "confident boxes miss them.*--classes.*--preview"),
        (lambda frame: replace(frame, objects=Objects()), "no |nothing"),
    ],
    ids=["blind", "misplaced", "unlabelled"],
)
def test_data_in_which_nothing_can_be_found_stops_at_once(
    run, streets, tmp_path, command, change, causes
):
    write_coco(tmp_path / "data", [change(streets[0])])
    assert re.search(causes, run(f"{command} {QUICK}"))
    assert not (tmp_path / "out").exists()


def test_the_precheck_can_be_left_out_and_looks_past_empty_frames(streets):
    with pytest.raises(InputError, match="precheck=False"):
        quick_audit([elsewhere(streets[0])], precheck=True)
    assert quick_audit([elsewhere(streets[0])], attacks=[]).results.cells[0].metrics.map == 0
    empty = [replace(frame, objects=Objects()) for frame in streets[:2]]
    with pytest.raises(InputError, match="nothing is labelled"):
        quick_audit(empty, precheck=True)
    assert quick_audit([*empty, streets[2]], attacks=[], precheck=True).results.complete


def test_a_preview_is_drawn_even_where_the_precheck_fails_and_replaces_nothing(
    run, streets, tmp_path
):
    write_coco(tmp_path / "data", [elsewhere(streets[0])])
    assert "miss them" in run(f"init data --preview {QUICK}")
    misplaced = read_rgb(tmp_path / "preview.png")
    write_coco(tmp_path / "data", streets[:1])
    assert run(f"init data --preview {QUICK}") == 0
    assert np.array_equal(read_rgb(tmp_path / "preview.png"), misplaced)
    assert not np.array_equal(read_rgb(tmp_path / "preview-2.png"), misplaced)


def test_too_few_scenes_give_no_interval(streets):
    video = [
        replace(streets[0], name=f"{n}", rgb=streets[0].rgb ^ np.uint8(n % 2)) for n in range(5)
    ]
    video = [replace(frame, scene=None) for frame in video]
    one, five = quick_audit(video), quick_audit(streets[:5])
    assert (one.results.scenes, one.worst_case("none").interval) == (1, None)
    low, high = five.worst_case("none").interval
    assert low < five.worst_case("none").map < high
    assert ("too few scenes" in repr(one), "too few scenes" in repr(five)) == (True, False)
