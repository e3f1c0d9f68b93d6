"""A record is reused only while nothing behind it has changed, and sharing a store loses none."""

import re
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from armory_clamp import Defense
from armory_clamp.defenses import DistributionClamp
from armory_clamp.evaluation.fingerprint import identity
from armory_clamp.evaluation.records import RecordStore
from tests.helpers import quick_audit, stored_records

CONSTRAINT = """
from pathlib import Path
from armory_clamp.constraints import Constraint

class Listed(Constraint):
    table: str

    def flag(self, rgb, depth):
        return rgb.min(axis=2) > int(Path(self.table).read_text())
"""


class Gain(torch.nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(float(gain)))

    def forward(self, x):
        return x * self.gain


class Holding(Defense):
    def __init__(self, held):
        self.held = held

    def pixels(self, view):
        return view.rgb


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def typed(value):
    names = {"__name__": "__main__"}
    exec(f"def scale(x): return x * {value}", names)
    return names["scale"]


def as_global(value):
    names = {"__name__": "__main__", "GAIN": value}
    exec("def scale(x): return x * GAIN", names)
    return names["scale"]


def hooked(value):
    module = torch.nn.Identity()
    module.register_forward_hook(lambda module, inputs, output: output * value)
    return module


def unsaved_buffer(value):
    module = torch.nn.Identity()
    module.register_buffer("gain", torch.tensor(value), persistent=False)
    return module


@pytest.mark.parametrize(
    "build",
    [
        Gain,
        lambda value: torch.fx.symbolic_trace(typed(value)),
        lambda value: lambda x: x * value,
        lambda value: partial(torch.mul, other=value),
        lambda value: Gain(value).forward,
        lambda value: np.random.default_rng(value),
        lambda value: np.r_[np.zeros(5000), value, np.zeros(5000)],
        lambda value: {"tables": [{value}]},
        lambda value: bytearray([value]),
        Slotted,
        typed,
        as_global,
        hooked,
        unsaved_buffer,
    ],
)
def test_state_of_any_form_is_in_the_hash(build):
    first, second = (identity(Holding(build(value)))[0] for value in (1, 2))
    assert first != second


def counts(result):
    return result.results.records_computed, result.results.records_reused


def test_new_weights_in_a_modules_file_are_computed_again(streets, tmp_path):
    path = tmp_path / "gain.pt"

    def audit():
        (module := Gain(1)).load_state_dict(torch.load(path))
        return quick_audit(streets[:1], {"gain": module}, [])

    torch.save(Gain(1).state_dict(), path)
    assert (counts(audit()), counts(audit())) == ((2, 0), (0, 2))
    torch.save(Gain(0).state_dict(), path)
    changed = audit()
    assert (counts(changed), changed.results.cell("gain", "clean").metrics.map) == ((1, 1), 0)


def test_a_file_that_a_custom_constraint_names_is_in_the_key(streets, tmp_path, monkeypatch):
    (tmp_path / "listed.py").write_text(CONSTRAINT)
    monkeypatch.syspath_prepend(tmp_path)
    table = tmp_path / "limit.txt"
    constraints = [{"kind": "listed.Listed", "table": str(table)}]
    defenses = {"mine": DistributionClamp(constraints=constraints)}
    found = []
    for limit in ("250", "250", "0"):
        table.write_text(limit)
        found.append(counts(quick_audit(streets[:1], defenses, [])))
    assert found == [(2, 0), (0, 2), (1, 1)]


@pytest.mark.parametrize(
    "named", [str, Path, lambda file: file.parent, lambda file: {"at": [file]}]
)
def test_so_is_a_file_that_a_defense_holds_the_name_of(tmp_path, named):
    file = tmp_path / "table.npy"
    hashes = []
    for content in ("1", "1", "2"):
        file.write_text(content)
        hashes.append(identity(Holding(named(file)))[0])
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_compiled_pattern_is_hashed_by_its_text():
    first, again, other = (identity(Holding(re.compile(text))) for text in "aab")
    assert first == again != other
    assert not first[1]


def test_state_that_cannot_be_hashed_is_never_reused(streets):
    class Session:
        """As those of ONNX Runtime and TensorRT are."""

        def __deepcopy__(self, memo):
            return self

        def __reduce_ex__(self, protocol):
            raise TypeError("cannot pickle it")

    first, second = (quick_audit(streets[:1], [Holding(Session())], []) for _ in range(2))
    assert (counts(first), counts(second)) == ((2, 0), (1, 1))
    assert "cannot be hashed" in second.results.warnings[0]


def test_a_defense_that_holds_what_cannot_be_copied_is_audited(streets, tmp_path):
    with (tmp_path / "log.txt").open("w") as log:
        defense = Holding([threading.Lock(), log, np])
        assert quick_audit(streets[:1], [defense], []).results.complete


def test_two_studies_at_once_on_one_store_lose_nothing(streets, tmp_path, monkeypatch):
    def audit(defense, store):
        return quick_audit(streets[:1], {"it": defense}, ["transfer"], records=tmp_path / store)

    apart = [audit(Gain(gain), "apart").results.cells for gain in (0.9, 0.8)]
    save, faster = RecordStore.save, []

    def overtaken(store, record):
        """The other study starts and ends after this one has seen what is missing."""
        monkeypatch.setattr(RecordStore, "save", save)
        faster.append(audit(Gain(0.8), "shared"))
        save(store, record)

    monkeypatch.setattr(RecordStore, "save", overtaken)
    slower = audit(Gain(0.9), "shared")
    assert [slower.results.cells, faster[0].results.cells] == apart
    records = stored_records(tmp_path / "shared")
    assert records == stored_records(tmp_path / "apart")
    assert sum(bool(record["trace"]) for record in records.values()) == 1


ANNOTATED = """
from typing import TYPE_CHECKING
from armory_clamp import Defense

if TYPE_CHECKING:
    from torch import Tensor

class Dim(Defense):
    factor: float = 0.9

    def __init__(self, table: Tensor | None = None):
        self.table = table

    def pixels(self, view) -> Tensor:
        return view.rgb * self.factor
"""


def test_annotations_that_only_a_type_checker_can_read_do_no_harm(streets, tmp_path, monkeypatch):
    (tmp_path / "annotated.py").write_text(ANNOTATED)
    monkeypatch.syspath_prepend(tmp_path)
    _, again = (quick_audit(streets[:1], {"dim": "annotated.Dim"}).results for _ in range(2))
    assert (again.records_computed, again.records_reused) == (0, 4)
