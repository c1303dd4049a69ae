"""`mqsmot train` and `mqsmot eval` on the labels that people bring."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from test_cli import run
from test_labels import SPELLINGS

from mqsmot import Tracker
from mqsmot.data.labels import read_mot, write_mot
from mqsmot.data.scenes import generate_scene
from mqsmot.data.sequences import find_sequences
from mqsmot.data.splits import Source, read_split
from mqsmot.evaluation.scoring import score_files
from mqsmot.evaluation.validation import validator
from mqsmot.files import InputError
from mqsmot.model.checkpoints import SHIPPED_WEIGHTS, load_network, read_tensors, save_network, write_tensors
from mqsmot.model.network import Network
from mqsmot.presets import TOY
from mqsmot.training import step
from mqsmot.training.loop import train
from mqsmot.training.start import data_fingerprint, inherit, plan_training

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
        ("1,1,100,60,120,110\n", "look like corners"),
        ("1,1,150,110,20,36\n", "look like centres"),
        ("1,1,5,5,20,40,0\n1,2,50,5,20,40,2\n", "seventh column looks like a class"),
        ("".join(f"{n},{n},50,50,20,40\n" for n in range(1, 31)), "no id appears twice"),
        ("1,1,5,5,20,40,1,3,1\n", "class 3, but labels.txt names 1 to 2"),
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


def test_names_stay_with_classes_from_0(cvat):
    rows = read_mot(cvat / "scene 0/gt/gt.txt")
    write_mot(rows.assign(**{"class": rows["class"] - 1}), cvat / "scene 0/gt/gt.txt")
    config, _ = plan_training(read_split(cvat / "scene 0"), {"tracking.detect": 0}, "toy")
    tracks = Tracker(Network(config)).update(np.zeros((64, 64, 3), np.uint8))
    assert len(tracks) and tracks.names == [("007", "référence, <b>")[label] for label in tracks.labels]
    with pytest.raises(InputError, match="class 1 is '007' here, but 'référence"):
        plan_training(read_split(cvat), {}, "toy")


def test_a_video_without_class_0_shares_the_names_of_one_with_it(cvat):
    for number, folder in enumerate(sorted(cvat.iterdir())):
        write_mot(read_mot(folder / "gt/gt.txt").assign(**{"class": 1 - number % 2}), folder / "gt/gt.txt")
    assert plan_training(read_split(cvat), {}, "toy")[0].model.class_names == {0: "007", 1: "référence, <b>"}


def test_coco_categories_keep_their_names(tmp_path):
    Image.new("L", (64, 48)).save(tmp_path / "a.png")
    coco = {
        "images": [{"id": 0, "file_name": "a.png", "width": 64, "height": 48}],
        "categories": [{"id": 7, "name": "car"}, {"id": 0, "name": "vehicles"}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 7, "bbox": [5, 5, 20, 20]}],
    }
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    model = plan_training(read_split(tmp_path / "labels.json"), {}, "toy")[0].model
    assert [model.class_names[number] for number in model.classes] == ["car"]


def test_a_class_inherits_by_its_name(tmp_path):
    earlier = Network(TOY.set({"model.classes": [1, 2], "model.names": ["person", "ball"]}))
    save_network(earlier, tmp_path / "weights.safetensors")
    swapped = Network(earlier.config.set({"model.names": ["ball", "person"]}))
    inherit(swapped, tmp_path)
    assert swapped.decoder.classify[0].weight.equal(earlier.decoder.classify[0].weight.flip(0))


@pytest.mark.parametrize("change", ["other validation", "validation labels", "validation pixels", "pixels", "rate"])
def test_resuming_notices_any_change(change, cvat, tmp_path):
    data, val = cvat / "scene 0", cvat / "scene 1"
    run("train", data, "--val", val, "--out", tmp_path / "run", *BRIEFLY)
    if change == "other validation":
        val = cvat / "scene 2"
    elif change == "validation labels":
        write_mot(read_mot(val / "gt/gt.txt")[1:], val / "gt/gt.txt")
    elif change == "rate":
        (data / "seqinfo.ini").write_text("[Sequence]\nframeRate=5")
    else:
        Image.new("RGB", (160, 128)).save((data if change == "pixels" else val) / "img1/000003.png")
    with pytest.raises(SystemExit, match="differs in the " + ("validation data" if "valid" in change else "frames")):
        run("train", data, "--val", val, "--out", tmp_path / "run", *BRIEFLY)


def test_fine_tuning_that_harms_keeps_the_start(toy_weights, scene_folder, tmp_path, capsys):
    harm = ["training.steps=6", "training.learning_rate=0.3", "training.warm_up=0", "training.averaging=0"]
    run("train", scene_folder, "--weights", toy_weights, "--out", tmp_path / "run", "--set", *harm)
    said = capsys.readouterr().out
    assert "frames 25 to 30 of scene 0" in said and "kept the starting weights" in said
    kept, start = (load_file(folder / "weights.safetensors") for folder in (tmp_path / "run", toy_weights))
    torch.testing.assert_close(kept, start, atol=0, rtol=0)

    run("train", scene_folder, "--weights", toy_weights, "--out", tmp_path / "all", "--no-val", "--set", *harm)
    held_out = validator([each.part(25, 30) for each in find_sequences(scene_folder)])
    assert held_out(load_network(tmp_path / "all"))["HOTA"] < held_out(load_network(toy_weights))["HOTA"] - 10


def test_the_saved_thresholds_suit_the_saved_weights(toy_weights, scene_folder, tmp_path):
    save_network(load_network(toy_weights, {"tracking.detect": 0.95}), start := tmp_path / "start.safetensors")
    for name, more in ("free", []), ("fixed", ["tracking.detect=0.95"]):
        options = ["--half", "train", "--weights", start, "--set", "training.steps=2", *more]
        run("train", scene_folder / "scene 0", "--out", tmp_path / name, *options)
    free, fixed = (load_network(tmp_path / name) for name in ("free", "fixed"))
    assert free.config.tracking.detect < fixed.config.tracking.detect == 0.95
    validate, chosen = (
        validator(read_split(scene_folder / "scene 0", "train").validate),
        read_tensors(tmp_path / "free/weights.safetensors")[1]["chosen"],
    )
    assert validate(free)["HOTA"] == chosen["HOTA"] > validate(fixed)["HOTA"] + 20
    assert chosen["frames"] == {"scene 0": [17, 30]}


def test_the_best_weights_survive_an_interruption(tmp_path):
    config = TOY.set({"training.steps": 6, "training.validate_every": 2})
    sources, start = [Source([generate_scene(0, frames=8)], weight=1)], tmp_path / "start.safetensors"
    save_network(Network(config), start)

    def scripted(*scores):
        left = list(scores)
        return lambda _: {"HOTA": left.pop(0), "tracking.detect": 0.25}

    with pytest.raises(IndexError):
        train(config, sources, tmp_path / "broken", scripted(50, 60), start)
    at_step_2 = load_file(tmp_path / "broken/weights.safetensors")
    resumed, record = train(config, sources, tmp_path / "broken", scripted(55, 40), start)
    train(config, sources, tmp_path / "whole", scripted(50, 60, 55, 40), start)
    assert record.kept["step"] == 2 and resumed.config.tracking.detect == 0.25
    for weights in resumed.state_dict(), *(load_file(each) for each in tmp_path.glob("*/weights.safetensors")):
        torch.testing.assert_close(dict(weights), at_step_2, atol=0, rtol=0)
    torch.testing.assert_close(*map(load_file, tmp_path.glob("*/state.safetensors")), atol=0, rtol=0)
    assert not all(map(torch.equal, at_step_2.values(), map(load_file(start).get, at_step_2), strict=True))


def test_a_run_of_0_2_goes_on_as_it_began(cvat, tmp_path, capsys):
    "It held nothing out, noted no frames, and read CVAT's occluded flag as a visibility of 0."
    data, folder = cvat / "scene 0", tmp_path / "run"
    rows = read_mot(data / "gt/gt.txt")
    write_mot(rows.assign(visibility=rows["id"] % 2), data / "gt/gt.txt")
    save_network(Network(TOY), start := tmp_path / "start.safetensors")
    command = ["train", data, "--weights", start, "--out", folder, "--set", "training.steps=2"]
    run(*command, "--no-val")
    state, header = read_tensors(folder / "state.safetensors")
    record = {name: header["record"][name] for name in ("settings", "start", "hardware", "losses", "validation")}
    (sequence,) = read_split(data).train[0].sequences
    as_read = replace(sequence, truth=sequence.truth.assign(visibility=1.0 * (sequence.truth["id"] % 2)))
    record["data"] = data_fingerprint([Source([as_read], 30.0)])
    write_tensors(
        folder / "state.safetensors", {name: each.clone() for name, each in state.items()}, {"record": record}
    )
    shutil.rmtree(folder / ".mqsmot")
    weights = (folder / "weights.safetensors").read_bytes()
    run(*command)
    assert "not validated" in capsys.readouterr().out and (folder / "weights.safetensors").read_bytes() == weights
