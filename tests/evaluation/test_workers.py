import os
import threading
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from armory_clamp import audit
from armory_clamp.evaluation import workers
from armory_clamp.evaluation.progress import Clock
from armory_clamp.evaluation.records import RecordStore


def records_of(folder, detector, streets, defense, **settings):
    audit(
        detector,
        streets[:2],
        {"mine": defense},
        ["colour"],
        ["surface"],
        steps=3,
        records=folder,
        precheck=False,
        progress=False,
        **settings,
    )
    store = RecordStore(folder)
    found = (store.load(path.stem) for path in sorted(folder.rglob("*.jsonl")))
    return [record.model_dump(exclude={"defense_ms"}) for record in found]


def test_records_do_not_depend_on_the_workers_or_the_threads(tmp_path, detector, streets):
    def dim(x):
        return x * 0.9

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    alone = records_of(tmp_path / "1", detector, streets, dim, workers=1)
    assert torch.get_num_threads() == 2
    torch.set_num_threads(before)
    with mock.patch.object(workers.LocalWorkers, "_here", side_effect=AssertionError):
        assert records_of(tmp_path / "2", detector, streets, dim, workers=2) == alone
    assert len(alone) == 6


class Locked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

    def forward(self, x):
        return x


def test_what_cannot_be_sent_runs_here(tmp_path, detector, streets, caplog):
    assert len(records_of(tmp_path, detector, streets, Locked(), workers=2)) == 6
    assert "goes on in one" in caplog.text


def test_the_work_of_workers_that_die_is_done_here(tmp_path, detector, streets, caplog):
    parent = os.getpid()

    def fatal_elsewhere(x):
        return x if os.getpid() == parent else os._exit(1)

    assert len(records_of(tmp_path, detector, streets, fatal_elsewhere, workers=2)) == 6
    assert "goes on in one" in caplog.text


@pytest.mark.parametrize(
    ("is_long", "threads", "spare", "started"),
    [
        (True, "", 99, [8]),
        (True, "3", 99, [3]),
        (True, "", 9, [4]),
        (True, "", 3, []),
        (False, "", 99, []),
    ],
)
def test_workers_follow_the_work_the_cores_and_the_memory(
    monkeypatch, is_long, threads, spare, started
):
    counts = []
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setattr(workers, "cpu_count", lambda: 8)
    monkeypatch.setattr(workers, "used_bytes", lambda: 1)
    monkeypatch.setattr(workers, "spare_bytes", lambda: spare)
    monkeypatch.setattr(workers, "Processes", lambda _, n, code: counts.append(n) or mock.Mock())
    evaluator = SimpleNamespace(attacks={}, detector=SimpleNamespace(device=torch.device("cpu")))
    with closing(workers.LocalWorkers(evaluator, None, lambda: is_long)) as local:
        local._has_workers()
    assert counts == started


def test_a_study_is_long_by_its_steps_until_it_has_been_timed():
    clock = Clock({("none", "race"): 50})
    for _ in range(9):
        assert not clock.is_long()
        clock.expect(("none", "race"))
    assert clock.is_long()
    clock.tick(("none", "race"))
    clock.tick(("none", "race"))
    assert not clock.is_long()
