"""The benchmarks run and compare what they say. No test here depends on how fast the machine is."""

import json
from itertools import islice

import pytest

from mqsmot.cli import main
from mqsmot.data.demo import DEMO_CLIP
from mqsmot.data.video import Video
from mqsmot.evaluation.peers import DetrWithOcSort
from mqsmot.measurements.bench import compare_command, compare_tuning, demo_in_1080p
from mqsmot.measurements.thesis_speed import TIMED, compare_frame, compare_step
from mqsmot.measurements.timing import at_size

pytestmark = pytest.mark.slow
SMALL = at_size(TIMED.set({"model.encoder_layers": 1, "model.decoder_layers": 1, "model.queries": 30}), 160)


def test_the_peer_follows_people():
    peer = DetrWithOcSort()
    *_, before, last = (peer.update(*frame) for frame in islice(Video(DEMO_CLIP), 5))
    assert len(set(before.ids) & set(last.ids)) >= 3


def test_tracking_and_tuning(tmp_path, capsys):
    video = demo_in_1080p(tmp_path / "short.mp4", frames=2)
    main(["bench", "--only", "track", "--video", str(video), "--rounds", "1", "--json"])
    row = json.loads(capsys.readouterr().out)[0]
    assert row["against"] == "DETR-R50 + OC-SORT" and row["ratio"] == pytest.approx(
        row["other"] / row["ours"], abs=0.01
    )
    assert compare_tuning(video, trials=2)[0].against == "2 runs of track"


def test_the_whole_command(tmp_path):
    rows = compare_command(demo_in_1080p(tmp_path / "short.mp4", frames=2), rounds=1)
    assert [row.against for row in rows] == ["DETR-R50's forward pass", "the same pass", "one thread", "one thread"]
    assert all(row.ours > 0 and row.other > 0 for row in rows)


@pytest.mark.parametrize("compare", [compare_frame, compare_step])
def test_the_thesis_preset(compare):
    *rows, share = compare(1, SMALL)
    assert all(row.ours > 0 and row.other > 0 for row in rows)
    assert 0 < share.ours < share.other
