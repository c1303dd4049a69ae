"""`mqsmot train` and `mqsmot eval` on the labels that people bring."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from test_cli import run
from test_labels import SPELLINGS

from mqsmot import Tracker
from mqsmot.data.labels import read_mot, write_mot
from mqsmot.evaluation.scoring import score_files
from mqsmot.files import InputError
from mqsmot.model.checkpoints import SHIPPED_WEIGHTS, load_network, write_tensors
from mqsmot.training import step

BRIEFLY = ["--preset", "toy", "--set", "training.steps=2"]


@pytest.fixture
def cvat(scene_folder, tmp_path):
    "Three tasks as CVAT exports them, in which every second person is of class 2."
    data = shutil.copytree(scene_folder, tmp_path / "données 1")
    for folder in data.iterdir():
        rows = read_mot(folder / "gt/gt.txt")
        write_mot(rows.assign(**{"class": 1 + rows["id"] % 2}), folder / "gt/gt.txt")
        (folder / "gt/labels.txt").write_bytes("\ufeff007\r\nréférence, <b>\r\n".encode())
        (folder / "seqinfo.ini").unlink()
    return data


def test_one_command_fine_tunes_the_shipped_weights(cvat, tmp_path, capsys):
    small = ["training.steps=1", "training.batch=1", "tracking.image_size=[64,96]", "clips.crop=[64,64]"]
    run("train", cvat / "scene 0", "--out", tmp_path / "run", "--half", "train", "--set", *small)
    assert "at step 0" in capsys.readouterr().out
    network, shipped = load_network(tmp_path / "run"), load_network(SHIPPED_WEIGHTS)
    assert (network.config.model.classes, network.config.model.names) == ((1, 2), ("007", "référence, <b>"))
    assert torch.allclose(network.base.proposer.project.weight, shipped.base.proposer.project.weight, atol=0.01)


def test_tasks_that_number_their_classes_differently(cvat, tmp_path):
    (cvat / "scene 2/gt/labels.txt").write_text("ball\n007\n")
    with pytest.raises(SystemExit, match="scene 2: class 1 is 'ball' here, but '007'"):
        run("train", cvat, "--out", tmp_path / "run", *BRIEFLY)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("", "no usable labels"),
        ("1,1,5,5,20,40,0,1,1\n", "no usable labels"),
        ("1,1,0.2,0.2,0.1,0.3\n", "in pixels, not fractions"),
        ("1,1,900,500,20,40\n", "outside the 160 x 128 frames"),
        ("1,1,5,5,20,40\n2,1,nan,5,20,40\n", "line 2: left is 'nan'"),
        ("31,1,5,5,20,40\n", "line 1: frame 31 is past the last frame"),
    ],
)
def test_labels_are_checked_before_the_first_step(rows, cause, cvat, tmp_path):
    (cvat / "scene 0/gt/gt.txt").write_text(rows)
    with pytest.raises(SystemExit, match=cause):
        run("train", cvat / "scene 0", "--out", tmp_path / "run", *BRIEFLY)
    assert not (tmp_path / "run").exists()


def test_overlaps_and_misspellings_are_refused(cvat, tmp_path):
    with pytest.raises(SystemExit, match="used for validation too"):
        run("train", cvat, "--val", cvat / "scene 1", "--out", tmp_path / "run", *BRIEFLY)
    with pytest.raises(SystemExit, match="did you mean training.learning_rate"):
        run("train", cvat, "--out", tmp_path / "run", *BRIEFLY, "training.learningrate=1")


def test_a_bad_loss_leaves_the_last_good_checkpoint(cvat, tmp_path, monkeypatch):
    def spoilt_after_a_checkpoint(*arguments, good=step.proposal_loss):
        return good(*arguments) * (torch.nan if (tmp_path / "run/run.json").exists() else 1)

    monkeypatch.setattr(step, "proposal_loss", spoilt_after_a_checkpoint)
    with pytest.raises(SystemExit, match=r"not finite in step 2, on scene \d, frame \d"):
        run("train", cvat, "--out", tmp_path / "run", *BRIEFLY, "training.save_every=1")
    assert all(each.isfinite().all() for each in load_file(tmp_path / "run/weights.safetensors").values())
    assert json.loads((tmp_path / "run/run.json").read_text())["format"] == 1


def test_loading_runs_no_code_and_knows_its_formats(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "pickled.safetensors").write_bytes(pickle.dumps(Touch()))
    write_tensors(tmp_path / "future.safetensors", {}, {"format": 99})
    for name, cause in ("pickled", "not an mqsmot checkpoint"), ("future", "needs a newer mqsmot"):
        with pytest.raises(InputError, match=cause):
            Tracker.from_pretrained(tmp_path / f"{name}.safetensors")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_scores_the_same(spelling, tmp_path):
    (tmp_path / "truth.txt").write_bytes(SPELLINGS[spelling].encode())
    (tmp_path / "result.txt").write_text("1,0,-10.5,20,30,80\n1,5,1338,20,30,80\n")  # the second is on a distractor
    scores = score_files(tmp_path / "truth.txt", tmp_path / "result.txt").loc["COMBINED"]
    assert scores[["HOTA", "MOTA", "CLR_FP"]].tolist() == pytest.approx([50, 50, 0])


@pytest.mark.parametrize("name", ["007", "1e3", "a b.v2", "R&D_<1>", "été"])
def test_sequence_names_stay_text(name, toy_weights, scene_folder, tmp_path, capsys):
    shutil.copytree(scene_folder / "scene 0", tmp_path / "data" / name)
    run("track", tmp_path / "data", "--out", tmp_path / "out", "--weights", toy_weights, "--video")
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == [f"{name}.mp4", f"{name}.txt"]
    capsys.readouterr()
    run("eval", tmp_path / "data", tmp_path / "out", "--json")
    assert list(json.loads(capsys.readouterr().out)) == [name, "COMBINED"]
