"""Tracking through ONNX Runtime gives the ids of the `Tracker`."""

from itertools import islice
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import torch

from mqsmot import Tracker
from mqsmot.cli import main
from mqsmot.data.demo import DEMO_CLIP
from mqsmot.data.scenes import generate_scene
from mqsmot.data.video import Video
from mqsmot.model.network import Network
from mqsmot.presets import TOY
from mqsmot.tracking.export import export, track_with_onnx

pytestmark = pytest.mark.usefixtures("fp32")


def same_ids(tracker, path, frames, pixels):
    "The ids in each frame, after checking that both sides agree on them and on the boxes."
    seen = []
    for frame, (ids, boxes, scores, labels) in zip(frames, track_with_onnx(path, frames), strict=True):
        expected = tracker.update(frame)
        assert ids.tolist() == expected.ids.tolist() and labels.tolist() == expected.labels.tolist()
        assert np.allclose(boxes, expected.boxes, atol=pixels) and np.allclose(scores, expected.scores, atol=0.02)
        seen.append(set(ids))
    return seen


def test_entries_exits_and_an_empty_start(toy_weights, tmp_path):
    path = tmp_path / "toy.onnx"
    main(["export", "--out", str(path), "--weights", str(toy_weights), "--width", "160", "--height", "128"])
    frames = [frame.image for frame in generate_scene(77, people=6, frames=60).frames()]
    ids = same_ids(Tracker.from_pretrained(toy_weights), path, [0 * frames[0] + 128, *frames], pixels=0.05)
    assert not ids[0] and ids[1] - ids[-1] and ids[-1] - ids[1]


@pytest.mark.slow
def test_key_frames_and_a_cut(tmp_path):
    torch.manual_seed(0)
    network = Network(TOY.set({"tracking.detect": 0, "tracking.keep": 0, "tracking.reuse": 0.25}))
    for weight in network.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    one, other = (generate_scene(seed).read_frame(1) for seed in (5, 6))
    frames = [np.roll(image, shift, 1) for shift, image in enumerate([one] * 4 + [other] * 2)]
    tracker = Tracker(network)
    with patch.object(network.trunk, "finer", wraps=network.trunk.finer) as finer:
        assert all(same_ids(tracker, export(network, tmp_path / "a.onnx", (128, 160)), frames, pixels=0.01))
    assert finer.call_count == 3  # the fourth frame is due, and the fifth is a cut
    graph = onnx.load(tmp_path / "a.onnx").graph
    (choice,) = (node for node in graph.node if "next_state_key_map" in node.output)
    assert "Conv" in {node.op_type for node in onnx.helper.get_node_attr_value(choice, "then_branch").node}


@pytest.mark.slow
def test_the_shipped_weights(tmp_path):
    frames = [frame.image for frame in islice(Video(DEMO_CLIP), 20)]
    main(["export", "--out", str(tmp_path / "lite.onnx"), "--width", "768", "--height", "576"])
    ids = same_ids(Tracker.from_pretrained(), tmp_path / "lite.onnx", frames, pixels=0.5)
    assert len(ids[0] & ids[-1]) >= 3


@pytest.mark.slow
def test_the_parts_of_the_thesis(tmp_path):
    torch.manual_seed(0)
    parts = {"model.geometry": "absolute", "model.encoder_layers": 1, "model.neck": "projections"}
    parts |= {"motion.model": "tpm", "motion.entry": "shadow", "tracking.detect": 0, "tracking.keep": 0}
    network = Network(TOY.set(parts))
    for weight in network.parameters():  # no ties, which each runtime breaks in its own way
        weight.data += 0.05 * torch.randn_like(weight)
    frames = [frame.image for frame in generate_scene(5, frames=3).frames()]
    assert all(same_ids(Tracker(network), export(network, tmp_path / "a.onnx", (128, 160)), frames, pixels=0.05))


@pytest.mark.parametrize(
    ("options", "message"), [(["--out", "video.mp4"], "end in .onnx"), (["--width", "0"], "0 wide")]
)
def test_bad_options(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=message):
        main(["export", "--out", "a.onnx", *options])
    assert not list(tmp_path.iterdir())
