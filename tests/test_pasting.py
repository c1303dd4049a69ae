"""Pasted people and tiled stills reach training with the right labels."""

import numpy as np
import pytest
import torch
from PIL import Image

from mqsmot.boxes import to_corners
from mqsmot.data.clips import FIRST_EXTRA, Clips
from mqsmot.data.pasting import read_cut_outs
from mqsmot.data.scenes import generate_scene
from mqsmot.data.splits import Source
from mqsmot.files import InputError
from mqsmot.presets import TOY
from mqsmot.training.loop import train

PLAIN = TOY.set({"clips.colour": 0, "clips.drift": 0.02})
VIDEO = [Source([generate_scene(0, people=3)], weight=1)]


def with_cut_out(folder, picture, **more):
    picture.save(folder / "one.png")
    return PLAIN.set({"clips.passers_by": 1, "clips.cut_outs": str(folder), **more})


def block():
    "A white block within a transparent margin, which its box must not include."
    picture = Image.new("RGBA", (40, 60))
    picture.paste("white", (10, 5, 30, 55))
    return picture


def test_pasted_pixels_lie_where_the_new_targets_are(tmp_path):
    plain, crowded = Clips(VIDEO, PLAIN), Clips(VIDEO, with_cut_out(tmp_path, block()))
    checked, hidden = 0, 0
    for step in range(60):
        (before,), (after,) = plain[step, 0], crowded[step, 0]
        real, added = after.targets[after.targets.ids < FIRST_EXTRA], after.targets[after.targets.ids >= FIRST_EXTRA]
        assert torch.equal(real.boxes, before.targets.boxes) and len(after.past) == len(after.targets)
        hidden += int((real.visibility < before.targets.visibility - 0.2).sum())
        rows, columns = (before.image != after.image).any(-1).nonzero().T
        if len(added) == 1 and added.visibility > 0.99 and len(rows) < 1.2 * 128 * 160 * added.boxes[0, 2:].prod():
            changed = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            assert np.allclose(changed, to_corners(added.boxes[0]) * torch.tensor([160, 128] * 2), atol=1)
            checked += 1
    assert checked > 5 and hidden > 5


def test_a_passer_by_keeps_its_id_and_walks_on(tmp_path):
    config = with_cut_out(tmp_path, block(), **{"training.recipe": "all_frames", "clips.drift": 0})
    paths = [
        [sample.targets.boxes[sample.targets.ids == FIRST_EXTRA] for sample in Clips(VIDEO, config)[step, 0]]
        for step in range(8)
    ]
    steps = torch.stack([torch.cat(path).diff(dim=0) for path in paths if all(map(len, path))])
    assert (steps - steps[:, :1]).abs().max() < 1e-5 and steps[..., 0].abs().max() > 0.005


@pytest.mark.parametrize("picture", [Image.new("RGB", (9, 9)), Image.new("RGBA", (9, 9))], ids=["opaque", "empty"])
def test_a_picture_that_is_no_cut_out_is_named(tmp_path, picture):
    with pytest.raises(InputError, match=r"one\.png: a cut-out"):
        [Clips(VIDEO, with_cut_out(tmp_path, picture))[step, 0] for step in range(0, 60, 6)]


def test_a_run_resumes_only_with_its_own_cut_outs(tmp_path):
    config = with_cut_out(tmp_path, block(), **{"training.steps": 1})
    for _ in range(2):
        train(config, VIDEO, tmp_path / "run")
        read_cut_outs.cache_clear()  # as in a new process
    with_cut_out(tmp_path, block().rotate(90))
    with pytest.raises(InputError, match="differs in the frames"):
        train(config, VIDEO, tmp_path / "run")


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(InputError, match="needs a folder"):
        PLAIN.set({"clips.passers_by": 1})
    with pytest.raises(InputError, match="leaves the frames as they are"):
        PLAIN.set({"clips.style": "whole", "clips.obstacles": 1})


def test_tiling_shows_more_people_and_smaller_ones():
    stills = [Source([generate_scene(seed).part(9, 9) for seed in range(6)], weight=1)]
    alone, tiled = (
        torch.cat([Clips(stills, PLAIN.set({"clips.tiled": share}))[step, 0][0].targets.boxes for step in range(10)])
        for share in (0, 1)
    )
    assert len(tiled) > 2.5 * len(alone) and tiled[:, 3].mean() < 0.65 * alone[:, 3].mean()
