"""What must hold for any input. The examples are drawn from a fixed seed."""

from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import box_iou, generalized_box_iou

from mqsmot.boxes import from_corners, giou, iou, refine_relative, relative_error, to_corners
from mqsmot.config import TrackingConfig
from mqsmot.data.clips import Clips
from mqsmot.data.labels import COLUMNS, mark, read_mot, write_mot
from mqsmot.data.sequences import MotSequence
from mqsmot.data.splits import Source
from mqsmot.model.queries import NOBODY, Kind, Predictions
from mqsmot.model.tracks import TrackState
from mqsmot.motion.kalman import KalmanFilter
from mqsmot.presets import TOY
from mqsmot.tracking.life_cycle import advance, elapse

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
seeds, fractions = st.integers(0, 2**31), st.floats(0, 1)
boxes = st.tuples(*[st.floats(-0.5, 1.5)] * 2, *[st.floats(0.05, 1)] * 2).map(lambda box: torch.tensor([box]).double())


@seeded
@given(boxes, boxes)
def test_boxes(a, b):
    torch.testing.assert_close(from_corners(to_corners(a)), a)
    torch.testing.assert_close(refine_relative(a, relative_error(b, a)), b)
    torch.testing.assert_close(iou(a, b), box_iou(to_corners(b), to_corners(a))[0])
    torch.testing.assert_close(giou(a, b), generalized_box_iou(to_corners(b), to_corners(a))[0])
    assert -1 <= giou(a, b) <= iou(a, b) + 1e-9 and 0 <= iou(a, b) <= 1


def hundredths(low, high):
    return st.integers(100 * low, 100 * high).map(lambda number: number / 100)


place, size = hundredths(-5000, 5000), hundredths(0, 5000)
rows = st.tuples(
    *(st.integers(1, 10**6), st.integers(0, 2**62), place, place, size, size),
    *(hundredths(0, 1), st.integers(1, 80), hundredths(0, 1)),
)


@seeded
@given(st.lists(rows, min_size=1, max_size=20, unique_by=lambda row: row[:2]))
def test_files_come_back_as_written(rows):
    with TemporaryDirectory() as folder:
        write_mot(pd.DataFrame(rows, columns=COLUMNS), f"{folder}/rows.txt")
        assert list(read_mot(f"{folder}/rows.txt").itertuples(index=False, name=None)) == sorted(rows)


def moving_square(width, height):
    "A white square on black, which moves 3 pixels to the right in each frame."
    truth = pd.DataFrame([(n, 5, 20 + 3 * n, 30, 40, 50, 1, 1, 1) for n in range(1, 13)], columns=COLUMNS)

    def read(number):
        image = np.zeros((height, width, 3), np.uint8)
        image[30:80, 20 + 3 * number : 60 + 3 * number] = 255
        return image

    return MotSequence("square", 12, 10, (width, height), mark(truth, "plain"), "plain", read, "drawn")


@seeded
@given(st.sampled_from(["crops", "trackformer", "motr", "whole"]), st.integers(100, 300), st.integers(90, 300), seeds)
def test_boxes_stay_on_their_objects(style, width, height, seed):
    changes = {"clips.style": style, "clips.frames": 3, "clips.drift": 0.05, "clips.colour": 0.2}
    config = TOY.set({**changes, "training.recipe": "last_frame", "training.seed": seed})
    for sample in Clips([Source([moving_square(width, height)], 1)], config)[0, 0]:
        ys, xs = (sample.image.float().mean(-1) > 128).nonzero().T
        extent = torch.tensor(sample.image.shape[1::-1] * 2)
        if not len(sample.targets):
            assert len(xs) < 0.5 * extent[:2].prod()
            continue
        corners = (to_corners(sample.targets.boxes[0]).clamp(0, 1) * extent).tolist()
        np.testing.assert_allclose([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], corners, atol=1.5)


@seeded
@given(seeds, fractions, fractions, fractions, st.integers(0, 6), st.sampled_from([0.5, 1, 5]))
def test_life_cycle(seed, detect, keep, revive, patience, dt):
    config = TrackingConfig(detect=detect, keep=keep, revive=revive, patience=patience, detection_nms=1)
    rng, motion, none, next_id = torch.Generator().manual_seed(seed), KalmanFilter(), torch.zeros(0), torch.tensor(1)
    nowhere = torch.zeros(0, 4)
    tracks = TrackState.born(none.long(), torch.zeros(0, 2), nowhere, none, none.long(), motion)
    waited = {}  # the same rules, one track at a time
    for _ in range(12):
        count = len(tracks) + 3
        found = Predictions(
            2 * torch.randn(count, 1, 1, generator=rng),
            torch.rand(count, 1, 4, generator=rng) + 0.01,
            torch.zeros(count, 2),
            torch.tensor([Kind.TRACK] * len(tracks) + [Kind.OBJECT] * 3),
            torch.tensor([*range(len(tracks)), *[NOBODY] * 3]),
        )
        for identity, score in zip(tracks.ids.tolist(), found.scores, strict=False):
            waited[identity] = 0 if score > (revive if waited[identity] else keep) else waited[identity] + dt
        waited = {identity: time for identity, time in waited.items() if time <= patience}
        waited |= {int(next_id) + number: 0 for number in range((found.scores[-3:] > detect).sum())}

        tracks, next_id = advance(elapse(tracks, dt, motion), found, dt, next_id, motion, config)
        assert list(zip(tracks.ids.tolist(), tracks.unseen.tolist(), strict=True)) == list(waited.items())
        assert motion.forecast(tracks.motion).boxes.isfinite().all() and (tracks.ids < next_id).all()
