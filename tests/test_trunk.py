"""The frozen trunk of `lite` is DETR-R50, and its fast paths stay close to it."""

import os
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pytest
import torch
from test_operator import run_python
from torch.testing import assert_close
from transformers import DetrModel

from mqsmot import Tracker
from mqsmot.backends.precision import fast_precision, has_fast_int8
from mqsmot.data.demo import DEMO_CLIP
from mqsmot.data.images import Frame
from mqsmot.data.video import Video
from mqsmot.model.trunk import normalise
from mqsmot.model.variants import trunks
from mqsmot.model.variants.trunks import DETR_REPOSITORY, DETR_REVISION, DetrTrunk
from mqsmot.tracking.pipeline import track_frames
from mqsmot.tracking.tracker import as_tensor


@pytest.fixture(scope="module")
def image():
    return as_tensor(next(iter(Video(DEMO_CLIP))).image)[..., 100:421, 200:650]


@torch.no_grad()
def test_matches_transformers(image):
    theirs = DetrModel.from_pretrained(DETR_REPOSITORY, revision=DETR_REVISION)(normalise(image))
    assert_close(DetrTrunk()(image)[-1].flatten(2).mT, theirs.encoder_last_hidden_state, atol=2e-3, rtol=0)


def test_the_fast_path_stays_close(image):
    trunk = Tracker.from_pretrained(device="cpu").network.trunk
    with fast_precision(torch.device("cpu")):
        fast = trunk(image)
    for approximate, exact in zip(fast, trunk(image), strict=True):
        assert (approximate.float() - exact).norm() < 0.25 * exact.norm()


def test_the_neck_and_the_encoder_on_bytes(image):
    floats, rounded = (
        Tracker.from_pretrained(device="cpu", image_size=(512, 704), int8=int8).encode(image).memory.float()
        for int8 in (False, True)
    )
    assert floats.equal(rounded) != has_fast_int8() and (floats - rounded).norm() < 0.03 * floats.norm()


@pytest.fixture(scope="module")
def small_tracker():
    return Tracker.from_pretrained(device="cpu", image_size=(192, 288), reuse=0.09, int8=True)


@pytest.fixture(scope="module")
def picture():
    return next(iter(Video(DEMO_CLIP))).image


def test_key_frames_follow_the_clock_and_the_picture(small_tracker, picture):
    def is_key(image, timestamp=None):
        with patch.object(trunks, "detr_encoder", wraps=trunks.detr_encoder) as encoder:
            small_tracker.update(image, timestamp)
        return encoder.called

    small_tracker.reset()
    assert [is_key(picture) for _ in range(4)] == [1, 0, 0, 1]  # at `frame_rate`
    small_tracker.reset()
    assert [is_key(picture, time) for time in (0, 0.08, 0.1, 0.2)] == [1, 0, 1, 1]
    cut, cropped = picture[::-1], picture[::-1, :-2]
    assert [is_key(image, 0.2) for image in (cut, cut, cropped)] == [1, 0, 1]


def test_several_frames_at_once_give_the_tracks_of_update(small_tracker, picture):
    frames = [Frame(np.roll(picture, 3 * at, 1)[:: -1 if at == 4 else 1], at / 30) for at in range(7)]
    small_tracker.reset()
    expected = [small_tracker.update(frame).boxes.tolist() for frame in frames[:2]]
    copied = deepcopy(small_tracker)  # between two key frames
    expected += [copied.update(frame).boxes.tolist() for frame in frames[2:]]
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with patch.object(Tracker, "update", side_effect=AssertionError("frame by frame")):
            found = [tracks.boxes.tolist() for _, _, tracks in track_frames(small_tracker, enumerate(frames))]
    finally:
        torch.set_num_threads(threads)
    assert found == expected and all(found[:4])


ON_A_LAPTOP = """
import torch
from mqsmot.backends.precision import active_dtype, fast_precision, may_use_bytes
with fast_precision(cpu := torch.device("cpu")):
    print(active_dtype(cpu), may_use_bytes(cpu))
"""


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx_vnni"), reason="needs a processor with AVX-VNNI")
@pytest.mark.parametrize(("instructions", "on_bytes"), [("AVX2_VNNI", True), ("AVX2", False)])
def test_a_processor_without_bf16(instructions, on_bytes):
    said = run_python(ON_A_LAPTOP, env=os.environ | {"ONEDNN_MAX_CPU_ISA": instructions, "MQSMOT_PRECISION": "auto"})
    assert said.split() == ["torch.float32", str(on_bytes)]
