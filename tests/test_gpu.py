"""What takes another path on a GPU. `make gpu-check` runs this with the operator's tests."""

import shutil
import subprocess
from itertools import islice

import pytest
import torch
from test_reproduce import BRIEF
from test_training import THESIS_RECIPE, command, state_in

from mqsmot.backends.precision import best_device
from mqsmot.data.demo import DEMO_CLIP
from mqsmot.data.scenes import generate_scene
from mqsmot.data.video import Video
from mqsmot.evaluation.validation import validator
from mqsmot.lab.laboratory import Lab
from mqsmot.measurements.costs import step_costs
from mqsmot.measurements.timing import at_size
from mqsmot.model.checkpoints import load_network
from mqsmot.presets import THESIS, TOY
from mqsmot.tracking.tracker import Tracker
from mqsmot.training import loop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_the_shipped_tracker_finds_what_the_cpu_finds(fp32):
    trackers = [Tracker.from_pretrained(device=device) for device in ("cpu", best_device())]
    for frame in islice(Video(DEMO_CLIP), 3):
        on_cpu, on_gpu = (tracker.update(*frame) for tracker in trackers)
        assert len(on_cpu) == len(on_gpu) > 0
        assert torch.cdist(torch.tensor(on_cpu.boxes), torch.tensor(on_gpu.boxes)).amin(1).max() < 2  # pixels


def test_the_toy_learns_to_track(toy_weights):
    validate = validator([generate_scene(seed) for seed in range(1000, 1005)])
    hota = validate(load_network(toy_weights).to(best_device()))["HOTA"]
    print(f"HOTA on unseen scenes: {hota}")
    assert hota > 60


def test_a_run_resumes(sources, tmp_path, monkeypatch):
    config, save = TOY.set({**THESIS_RECIPE, "training.steps": 4, "training.save_every": 2}), loop.save_run

    def keep_the_first(folder, *arguments):
        save(folder, *arguments)
        if not (tmp_path / "half").exists():
            shutil.copytree(folder, tmp_path / "half")

    monkeypatch.setattr(loop, "save_run", keep_the_first)
    whole, resumed = (loop.train(config, sources, tmp_path / name)[1].losses[-1] for name in ("whole", "half"))
    assert resumed == pytest.approx(whole, rel=0.05)  # a GPU's sums have no fixed order


def test_a_step_of_the_thesis_preset():
    (costs,) = step_costs({"thesis": at_size(THESIS, 1536)}, rounds=3)
    print(f"a clip at 1536 pixels: {costs['ms']:.0f} ms and {costs['MB'] / 1000:.1f} GB (quoted: under 6 GB)")
    assert costs["MB"] > 4 * costs["parameters"] / 1e6


def test_a_table_through_the_workers(tmp_path):
    lab = Lab("toy", out=tmp_path, **BRIEF)
    hardware = {lab.archive.read(trial.run)["hardware"] for trial in lab.trials("table-5.10")}
    assert hardware == {torch.cuda.get_device_name()}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_share_a_run(scene_folder, tmp_path):
    subprocess.run(command(scene_folder, tmp_path, {"training.steps": 3}, processes=2), check=True)
    assert state_in(tmp_path)["steps_done"] == 3
