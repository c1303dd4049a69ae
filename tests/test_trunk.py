"""The frozen trunk of `lite` is DETR-R50, and its fast paths stay close to it."""

import pytest
import torch
from torch.testing import assert_close
from transformers import DetrModel

from mqsmot import Tracker
from mqsmot.backends.precision import fast_precision
from mqsmot.data.demo import DEMO_CLIP
from mqsmot.data.video import Video
from mqsmot.model.trunk import normalise
from mqsmot.model.variants.trunks import DETR_REPOSITORY, DETR_REVISION, DetrTrunk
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
