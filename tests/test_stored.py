"""What release 0.2.0 wrote opens whole, tracks alike and resumes.

`tests/stored/0.2.0` was written by running this file as a script with that release (commit 447af25).
Never write it again.
"""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from mqsmot import Tracker
from mqsmot.data.scenes import generate_scene
from mqsmot.data.splits import Source
from mqsmot.evaluation.tuning import tune
from mqsmot.model.checkpoints import read_tensors, read_weights
from mqsmot.presets import TOY
from mqsmot.training.loop import train
from mqsmot.training.trainer import Trainer

STORED = Path(__file__).parent / "stored/0.2.0"
SMALL = {"model.width": 16, "model.heads": 2, "model.feedforward": 32, "training.steps": 153, "training.save_every": 50}
LIKE_THE_THESIS = {
    **{"model.neck": "projections", "model.encoder_layers": 1, "model.geometry": "absolute", "model.cues": False},
    **{"model.dense_proposals": False, "motion.model": "tpm", "motion.entry": "shadow", "motion.width": 16},
    **{"training.recipe": "last_frame", "clips.frames": 2, "training.optimiser": "adamw", "training.batch": 2},
    **{"tracking.detect": 0.1, "tracking.keep": 0.1},
}
RUNS = {"lite": {**SMALL, "tracking.detect": 0.3, "tracking.keep": 0.2}, "thesis": {**SMALL, **LIKE_THE_THESIS}}
WEIGHTS = [*RUNS, "tuned.safetensors"]


def sources():
    return [Source([generate_scene(seed) for seed in range(6)], weight=1)]


def tracked(weights):
    tracker = Tracker.from_pretrained(weights)
    frames = [tracker.update(*frame) for frame in generate_scene(50, frames=5).frames()]
    rows = [np.column_stack([tracks.ids, tracks.boxes, 100 * tracks.scores]) for tracks in frames]
    return np.concatenate(rows).round(3).tolist()


def resumed(folder):
    "The losses of the last three steps, and how far these move each of the weights."
    before, config = read_weights(folder)
    before = {name: tensor.clone() for name, tensor in before.items()}
    network, record = train(config, sources(), folder)
    moved = {name: (weight - before[name]).norm().item() for name, weight in network.named_parameters()}
    return {"losses": record.losses[-1], "moved": moved}


@pytest.fixture
def expected(fp32):
    return json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("name", WEIGHTS)
def test_stored_weights_track_alike(name, expected):
    assert len(expected["tracks"][name]) > 5
    np.testing.assert_allclose(tracked(STORED / name), expected["tracks"][name], atol=0.05)


def test_tuned_settings_are_kept():
    (tuning,) = read_tensors(STORED / "tuned.safetensors")[1]["tuning"]
    config = Tracker.from_pretrained(STORED / "tuned.safetensors").config
    assert {name: getattr(config, name) for name in tuning["settings"]} == tuning["settings"] != tuning["previous"]


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes(name, expected, tmp_path):
    found, wanted = resumed(shutil.copytree(STORED / name, tmp_path / name)), expected["resumed"][name]
    assert found["losses"] == pytest.approx(wanted["losses"], rel=0.01, abs=2e-4)
    assert found["moved"] == pytest.approx(wanted["moved"], rel=0.1, abs=1e-5)


def test_a_preset_that_has_gained_a_setting_resumes_without_it(tmp_path):
    from mqsmot.data.splits import Split
    from mqsmot.training.start import plan_training

    def standardises(folder):
        return plan_training(Split(sources(), []), {}, "thesis", folder=folder)[0].motion.standardise

    assert standardises(tmp_path) and not standardises(STORED / "thesis")


if __name__ == "__main__":
    from tempfile import mkdtemp

    os.environ["MQSMOT_PRECISION"] = "fp32"
    update = Trainer.update

    def interrupted(trainer):
        if trainer.steps_done == 150:
            raise KeyboardInterrupt
        update(trainer)

    for name, changes in RUNS.items():
        with patch.object(Trainer, "update", interrupted), suppress(KeyboardInterrupt):
            train(TOY.set(changes), sources(), STORED / name)
    tune(STORED / "lite", [generate_scene(60)], STORED / "tuned.safetensors", trials=15)
    runs = {name: resumed(shutil.copytree(STORED / name, Path(mkdtemp()) / name)) for name in RUNS}
    (STORED / "expected.json").write_text(
        json.dumps({"tracks": {n: tracked(STORED / n) for n in WEIGHTS}, "resumed": runs})
    )
