"""Every row of the ablation tables trains and tracks at toy size."""

import math

import numpy as np
import pytest

from mqsmot.data.scenes import generate_scene
from mqsmot.lab.ablations import cost_rows, tables
from mqsmot.model.checkpoints import load_network
from mqsmot.presets import TOY
from mqsmot.tracking.tracker import Tracker
from mqsmot.training.loop import train

THESIS_IN_MINIATURE = TOY.set(
    {
        "model.neck": "projections",
        "model.encoder_layers": 1,
        "model.geometry": "absolute",
        "model.dense_proposals": False,
        "model.cues": False,
        "training.optimiser": "adamw",
        "training.steps": 3,
        "training.batch": 2,
    }
)
TABLES = tables(THESIS_IN_MINIATURE) | {"costs": cost_rows(THESIS_IN_MINIATURE).values()}
ROWS = {
    f"{table}: {row.name} ({row.data})": row for table, rows in TABLES.items() for row in rows if row.setup != "lite"
}


@pytest.fixture(scope="module")
def runs():
    return {}


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_row_trains_and_tracks(row, runs, sources, tmp_path):
    config = row.trained(THESIS_IN_MINIATURE)
    if config not in runs:
        _, record = train(config, sources, tmp_path)
        assert all(map(math.isfinite, record.losses[-1].values())) and record.losses[-1]["box"] > 0
        runs[config] = tmp_path

    # Three steps give no confident scores, so every query is let through.
    tracker = Tracker(load_network(runs[config], {**row.tracking, "tracking.detect": 0, "tracking.keep": 0}))
    first, _, last = (tracker.update(*frame) for frame in generate_scene(99, frames=3).frames())
    assert len(first) and set(first.ids) & set(last.ids)
    assert np.isfinite(last.boxes).all() and (last.boxes[:, 2:] > last.boxes[:, :2]).all()


def test_the_rows_of_a_table_differ():
    for name, rows in tables().items():
        assert len({(row.tracked(TOY), row.data, row.tuned, row.snapshot, row.control) for row in rows}) == len(rows), (
            name
        )
