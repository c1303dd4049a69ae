"""The shipped weights on the demo clip, and the recipe that made them."""

import json
import runpy
import subprocess
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from mqsmot import Tracker
from mqsmot.cli import main
from mqsmot.data.demo import DEMO_CLIP
from mqsmot.data.labels import read_mot
from mqsmot.data.scenes import generate_scene, write_sequence
from mqsmot.data.video import Video
from mqsmot.model.checkpoints import SHIPPED_WEIGHTS, read_tensors, read_weights
from mqsmot.training.run_folder import Record
from mqsmot.training.start import weights_fingerprint

RESULTS = Path(__file__).parents[1] / "results"
STAGE_1 = SHIPPED_WEIGHTS.with_name("lite-0.2.0.safetensors")


def test_the_demo_follows_its_nine_people(tmp_path):
    main(["track", str(DEMO_CLIP), "--out", str(tmp_path), "--video"])
    rows = read_mot(tmp_path / "demo.txt")
    assert sum(1 for _ in Video(tmp_path / "demo.mp4")) == 100 and rows["frame"].value_counts().between(4, 10).all()
    assert 9 <= rows["id"].nunique() <= 10 and (rows["id"].value_counts() > 80).sum() >= 6


def test_a_cut_ends_all_tracks():
    def shared_ids(**settings):
        tracker = Tracker.from_pretrained(image_size=(288, 512), **settings)
        before, after = ([tracker.update(image).ids for image in shot] for shot in shots)
        assert len(before[0]) and set(before[0]) & set(before[1]) and len(after[0])
        return set(np.concatenate(before)) & set(np.concatenate(after))

    # The same people stand in the same places in another scene, which is the most that could tempt a track.
    first = [frame.image for frame in islice(Video(DEMO_CLIP), 2)]
    other = first[1][::-1, ::-1, ::-1].copy()  # upside down, and in other colours
    for left, top, right, bottom in Tracker.from_pretrained().update(first[1]).boxes.round().astype(int).clip(0):
        other[top:bottom, left:right] = first[1][top:bottom, left:right]
    shots = first, [other]
    assert not shared_ids() and shared_ids(end_at_cuts=False)


def test_every_shape_gets_its_pixels():
    fit = read_weights(SHIPPED_WEIGHTS)[1].tracking.fit
    assert fit(1080, 1920) == (576, 1024) and fit(480, 640) == (576, 768)
    for size in (384, 3072), (3072, 384), (1080, 3840):
        assert np.prod(fit(*size)) == pytest.approx(576 * 1024, rel=0.07)


def test_a_panorama_keeps_its_people():
    tile = next(islice(Video(DEMO_CLIP), 50, None)).image[96:480]
    wide = np.tile(tile, (1, 6, 1))
    alone, found, shrunk = (
        len(Tracker.from_pretrained(**settings).update(image))
        for image, settings in ((tile, {}), (wide, {}), (wide, {"limit_area": False}))
    )
    assert found >= 0.7 * 6 * alone > shrunk


def test_the_records_belong_to_the_weights():
    first, second, third = (json.loads((RESULTS / f"lite/stage-{stage}/run.json").read_text()) for stage in (1, 2, 3))
    config, (earlier, earlier_config) = read_weights(SHIPPED_WEIGHTS)[1], read_weights(STAGE_1)
    assert first.pop("format") == 1
    recorded = Record(**first | {"settings": earlier_config.flat()})
    assert all(name.startswith("tracking.") for name in recorded.differences(Record(**first)))
    assert second["start"] == third["start"] == weights_fingerprint(earlier)
    assert second["losses"][-1]["step"] == second["settings"]["training.steps"]
    thresholds = runpy.run_path(RESULTS / "lite/stage_3.py")["THRESHOLDS"]
    assert earlier_config.set(third["changes"] | thresholds) == config


def test_a_fine_tuning_of_earlier_shipped_weights_resumes(tmp_path, monkeypatch):
    small = ["training.steps=1", "training.batch=1", "clips.crop=[64,64]"]
    scene = write_sequence(generate_scene(0, frames=12), tmp_path / "scene")
    command = ["train", str(scene), "--out", str(tmp_path / "run"), "--no-val", "--set", *small]
    with monkeypatch.context() as as_it_was:
        as_it_was.setattr("mqsmot.training.start.SHIPPED_WEIGHTS", STAGE_1)
        main(command)
    main(command)
    assert not read_tensors(tmp_path / "run/weights.safetensors")[1]["config"]["model.identity_head"]


@pytest.mark.slow
def test_the_recipe_at_reduced_steps(data_root, tmp_path):
    if not all((data_root / folder).exists() for folder in ("coco-val2017", "cut-outs")):
        pytest.skip("needs coco-val2017 and cut-outs under $MQSMOT_DATA")
    subprocess.run([RESULTS / "lite/recipe.sh", tmp_path, "training.steps=4"], check=True)
    assert read_weights(tmp_path / "lite.safetensors")[1] == read_weights(SHIPPED_WEIGHTS)[1].set({"training.steps": 4})
