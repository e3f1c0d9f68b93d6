"""What goes wrong around GPUs, emulated: with torch's `meta` device, and a stand-in for Ray."""

import os
import threading
from types import SimpleNamespace

import pytest
import torch
from art.defences.preprocessor import CutoutPyTorch

from armory_clamp import Defense, InputError, load_detector
from armory_clamp._support.devices import device_of, private_copy
from armory_clamp._support.seeds import seeded
from armory_clamp.attacks import RobustDPatch
from armory_clamp.defenses.adapt import as_defended, as_defense
from armory_clamp.defenses.defended import Defended
from tests.helpers import quick_audit, stored_records, with_defenses

META = torch.device("meta")


class Tabled(Defense):
    def __init__(self):
        self.tables = {"gain": [torch.ones(3, 1, 1)]}

    def pixels(self, view):
        return view.rgb * self.tables["gain"][0]


def test_defenses_move_with_their_detector(detector):
    attached = with_defenses(detector, [CutoutPyTorch(9, apply_predict=True, device_type="cpu")])
    inner = as_defended(attached)
    module = as_defense(torch.nn.Conv2d(3, 3, 1))
    original = Defended(inner.detector, [*inner.defenses, Tabled(), module])
    moved = private_copy(original, META)
    cutout, tabled, convolution = moved.defenses
    assert moved.device == cutout.preprocessor.device == META
    assert device_of(tabled) == device_of(convolution) == META
    assert {device_of(part).type for part in (original, *original.defenses)} == {"cpu"}


def test_a_driver_too_old_to_start_does_not_stop_a_run_on_the_cpu(streets, monkeypatch):
    def start():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    for module in (torch.cuda, torch.cuda.random):
        monkeypatch.setattr(module, "_lazy_init", start)
    assert quick_audit(streets[:1], [Tabled()], ["coarse"]).results.complete


def test_dense_gradients_do_not_take_turns_at_the_generators(streets):
    detector = as_defended(load_detector("compact", device_type="cpu"))
    attack = RobustDPatch(max_iter=1, windowed=False)
    traces = []
    thread = threading.Thread(
        target=lambda: traces.append(attack.perturb(streets[0], detector, None)[1])
    )
    with seeded(0):
        thread.start()
        thread.join(60)
        assert len(traces) == 1


@pytest.fixture
def cluster(monkeypatch):
    """Ray's calls, answered in this process. The first `memory_faults` tasks are killed."""
    ray = pytest.importorskip("ray")
    state = SimpleNamespace(resources=None, hired=[], memory_faults=0, running=False)

    def init(address, num_gpus=None, **settings):
        assert not state.running
        counted = len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))  # as Ray does, even for -1
        gpus = counted if num_gpus is None else num_gpus
        state.resources, state.running = {"CPU": 2} | ({"GPU": gpus} if gpus else {}), True

    def remote(**needs):
        def hire(kind):
            state.hired.append(needs)
            worker = kind()

            def run(task):
                if state.memory_faults:
                    state.memory_faults -= 1
                    raise ray.exceptions.OutOfMemoryError("the node is low on memory")
                return worker.run(task)

            return SimpleNamespace(start=later(worker.start), run=later(run))

        return lambda kind: SimpleNamespace(remote=lambda: hire(kind))

    def later(method):
        return SimpleNamespace(remote=lambda *arguments: lambda: method(*arguments))

    calls = {
        "init": init,
        "is_initialized": lambda: state.running,
        "shutdown": lambda: setattr(state, "running", False),
        "cluster_resources": lambda: state.resources,
        "remote": remote,
        "put": lambda value: value,
        "wait": lambda calls, timeout: (calls[:1], calls[1:]),
        "get": lambda call: call(),
        "kill": lambda worker: None,
    }
    for name, call in calls.items():
        monkeypatch.setattr(ray, name, call)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return state


def test_hidden_gpus_are_none_to_ray(cluster, streets):
    assert quick_audit(streets[:1], ray={}).results.complete
    assert cluster.hired == [{"num_cpus": 1, "num_gpus": 0}] * 2


def test_a_task_killed_for_memory_is_tried_again_but_not_for_ever(cluster, streets, tmp_path):
    settings = {"ray": {"threads": torch.get_num_threads(), "workers": 2}}
    quick_audit(streets[:1], records=tmp_path / "plain")
    cluster.memory_faults = 2
    quick_audit(streets[:1], records=tmp_path / "ray", **settings)
    assert (cluster.memory_faults, len(cluster.hired)) == (0, 4)
    assert stored_records(tmp_path / "ray") == stored_records(tmp_path / "plain") != {}
    cluster.memory_faults = 100
    with pytest.raises(InputError, match="4 workers died on it"):
        quick_audit(streets[:1], resume=False, **settings)


def test_ray_and_torch_are_left_as_they_were_found(cluster, streets):
    threads = torch.get_num_threads()
    with pytest.raises(InputError, match="no room"):
        quick_audit(streets[:1], ray={"threads": threads + 2})
    assert (cluster.running, torch.get_num_threads()) == (False, threads)
    cluster.running = True  # the user's own
    assert quick_audit(streets[:1], ray={"threads": threads + 1, "workers": 1}).results.complete
    assert (cluster.running, torch.get_num_threads()) == (True, threads)
