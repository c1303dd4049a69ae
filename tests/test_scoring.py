"""Scores against TrackEval's own file-based evaluation, against published tables, and on awkward input."""

import json
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from trackeval.datasets import MotChallenge2DBox
from trackeval.metrics import CLEAR, HOTA, Count, Identity

from mqsmot.cli import main
from mqsmot.data.labels import BOX, COLUMNS, read_mot, write_mot
from mqsmot.data.sequences import find_sequences
from mqsmot.evaluation.errors import verdicts
from mqsmot.evaluation.metrics import score
from mqsmot.evaluation.scoring import score_files
from mqsmot.files import InputError

DATA = Path(os.environ.get("MQSMOT_DATA", ""))
real_data = pytest.mark.skipif(not os.environ.get("MQSMOT_DATA"), reason="needs $MQSMOT_DATA")


def walkers(*classes, frames=range(1, 11)):
    "One object of each class, far apart."
    rows = [[n, id_, 100 * id_ + n, 0, 40, 90, 1, class_, 1] for n in frames for id_, class_ in enumerate(classes)]
    return pd.DataFrame(rows, columns=COLUMNS)


@pytest.fixture
def evaluate(tmp_path):
    def evaluate(truth, tracks, length=10, **options):
        write_mot(truth, tmp_path / "truth/walk/gt/gt.txt")
        write_mot(tracks, tmp_path / "tracks/walk.txt")
        if length:
            (tmp_path / "truth/walk/seqinfo.ini").write_text(f"[Sequence]\nseqLength={length}")
        return score_files(tmp_path / "truth", tmp_path / "tracks", **options).loc["COMBINED"]

    return evaluate


def crowd(rng):
    "Overlapping people, distractors and cars with empty frames between, and a sloppy tracker's view of them."
    rows = []
    for id_, class_ in enumerate([1, 1, 1, 1, 1, 1, 2, 3, 6, 7, 8, 12]):
        flag = class_ == 1 and id_ > 0
        left = rng.uniform(0, 120) + rng.normal(0, 3, 40).cumsum()
        rows += [[n + 1, id_, left[n], 0, 40, 90, flag, class_, 1] for n in range(rng.integers(15), 40) if n % 9]
    truth = pd.DataFrame(rows, columns=COLUMNS)
    tracks = truth.sample(frac=0.8, random_state=rng).assign(**{"score": 0.9, "class": -1})
    tracks[BOX] = tracks[BOX] + rng.normal(0, 4, (len(tracks), 4))
    tracks["id"] = (tracks["id"] + tracks["frame"] // 15) % 12 + 20 * (rng.random(len(tracks)) < 0.1)
    return truth[truth["frame"] != 21], tracks[tracks["frame"] != 25].sort_values("id")  # ties go by row order


@pytest.mark.parametrize("protocol", ["mot15", "mot17", "mot20"])
@pytest.mark.parametrize("seed", range(3))
def test_every_column_equals_trackeval(tmp_path, protocol, seed):
    rng = np.random.default_rng(seed)
    lengths = dict.fromkeys(["a", "b", "nothing-found", "nobody-there"], 40)
    for name in lengths:
        truth, tracks = crowd(rng)
        write_mot(truth.assign(score=0) if name == "nobody-there" else truth, tmp_path / name / "gt/gt.txt")
        write_mot(tracks[:0] if name == "nothing-found" else tracks, tmp_path / "tracks" / f"{name}.txt")
    ours = score_files(tmp_path, tmp_path / "tracks", protocol=protocol)
    found = {name: read_mot(tmp_path / "tracks" / f"{name}.txt") for name in lengths}
    counts = verdicts(find_sequences(tmp_path, protocol), found)["verdict"].value_counts()
    assert counts["switched"] == ours.at["COMBINED", "IDSW"] > 10
    assert counts["false"] + counts["misplaced"] == ours.at["COMBINED", "CLR_FP"]

    folders = {"GT_FOLDER": str(tmp_path), "TRACKERS_FOLDER": str(tmp_path), "TRACKER_SUB_FOLDER": ""}
    choices = {"BENCHMARK": protocol.upper(), "SEQ_INFO": lengths, "TRACKERS_TO_EVAL": ["tracks"]}
    files = MotChallenge2DBox({**folders, **choices, "SKIP_SPLIT_FOL": True})
    data = {n: files.get_preprocessed_seq_data(files.get_raw_seq_data("tracks", n), "pedestrian") for n in lengths}
    for metric in (HOTA(), CLEAR(), Identity(), Count()):
        theirs = {name: metric.eval_sequence(each) for name, each in data.items()}
        for name, result in {**theirs, "COMBINED": metric.combine_sequences(theirs)}.items():
            for column in metric.summary_fields:
                scale = 1 if ours[column].dtype.kind == "i" else 100
                assert ours.at[name, column] == pytest.approx(scale * np.mean(result[column])), (name, column)


def test_a_users_class_2_is_no_distractor(evaluate):
    assert evaluate(walkers(1, 2), walkers(1))["CLR_FN"] == 10
    assert evaluate(walkers(1, 2), walkers(1), protocol="mot17")["HOTA"] == 100


@pytest.mark.parametrize(
    "truth, tracks, mota",
    [((1, 2), (1, 2), 100), ((1, 2), (-1, -1), 100), ((1, 2), (1, 1), 0), ((1, 1), (0, 0), 100)],
)
def test_classes_must_agree_where_there_are_several(evaluate, truth, tracks, mota):
    assert evaluate(walkers(*truth), walkers(*tracks))["MOTA"] == mota


@pytest.mark.parametrize("distractor_id", [-5, 5])
def test_a_distractor_on_top_of_a_person_takes_nothing_away(evaluate, distractor_id):
    truth = pd.concat([walkers(1), walkers(7).assign(score=0, id=distractor_id)])
    assert evaluate(truth, walkers(1))["HOTA"] == 100


def test_huge_ids_and_an_empty_result(evaluate):
    assert evaluate(walkers(1), walkers(1).assign(id=2**62))["HOTA"] == 100
    assert evaluate(walkers(1), walkers())[["HOTA", "MOTA", "IDF1", "CLR_FN"]].tolist() == [0, 0, 0, 10]


def test_a_new_id_for_every_box(evaluate):
    truth = walkers(*[1] * 100, frames=range(1, 101))
    result = evaluate(truth, truth.assign(id=range(len(truth))), length=100)
    assert result[["IDs", "IDTP", "IDSW"]].tolist() == [10_000, 100, 9_900]


def test_many_ids_need_little_memory(evaluate):
    truth = walkers(*[1] * 50, frames=range(1, 141)).assign(id=range(7000))
    tracemalloc.start()
    result, (_, peak) = evaluate(truth, truth, length=140), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result[["HOTA", "IDF1"]].tolist() == [100, 100] and peak < 50e6  # a table of all pairs has 390 MB


@pytest.mark.parametrize("classes", [(1, 1), (1, 20), (-1, -1)])
def test_a_flagged_box_is_ignored_in_own_labels(evaluate, classes):
    truth = walkers(*classes).assign(score=lambda rows: 1 - rows["id"])
    assert evaluate(truth, walkers(*classes))["MOTA"] == evaluate(truth, walkers(1))["MOTA"] == 100
    assert evaluate(truth, walkers(*classes), protocol="mot15")["MOTA"] == 0


@pytest.mark.parametrize(
    "frames, cause",
    [
        (range(1, 31, 4), "no rows for frames 2 to 4, 6 to 8, .*--stride 4"),
        (range(2, 31, 2), "--stride 2"),
        (range(1, 17), "no rows for frames 17 to 30.*--half train"),
        (range(1, 10), "no rows for frames 10 to 30.*interrupted"),
        (range(17, 31), "no rows for frames 1 to 16"),
    ],
)
def test_a_result_that_leaves_frames_out(evaluate, frames, cause):
    truth, tracks = walkers(1, 1, frames=range(1, 31)), walkers(1, 1, frames=frames)
    with pytest.raises(InputError, match=cause):
        evaluate(truth, tracks, 30)
    assert evaluate(truth, tracks, 30, frames="shared")["HOTA"] == 100
    assert evaluate(truth, tracks, 30, frames="all")["CLR_FN"] == len(truth) - len(tracks)


def test_a_poor_tracker_is_scored(evaluate, caplog):
    truth = walkers(1, 1, frames=range(1, 31))
    assert evaluate(walkers(1, 1), walkers(1, 1, frames=range(4, 11)))["CLR_FN"] == 6
    assert evaluate(truth, walkers(1, frames=[3, 9, 27]), 30)["CLR_TP"] == 3
    assert evaluate(truth, truth.assign(left=truth["left"] + 8), 30)["MOTA"] == 100
    assert evaluate(truth, walkers(1, frames=range(1, 10)), 30)["CLR_TP"] == 9 and "10 to 30" in caplog.text


def test_a_patchy_result_with_a_stride(evaluate):
    truth, tracks = walkers(1, frames=range(1, 41)), walkers(1, frames=[n for n in range(1, 36, 2) if n % 3])
    with pytest.raises(InputError, match="--stride 2"):
        evaluate(truth, tracks, 40)
    assert evaluate(truth, tracks, 40, frames="shared")["CLR_FN"] == 20 - len(tracks)


def test_a_tracker_falls_silent_when_those_it_can_see_have_left(evaluate):
    couple = walkers(1, 1, frames=range(1, 11))
    truth = pd.concat([couple, walkers(1, frames=range(1, 31)).assign(id=9, left=500)])
    assert evaluate(truth, couple, 30)[["CLR_TP", "CLR_FN"]].tolist() == [20, 30]
    abreast = walkers(1, 1, frames=range(1, 31)).eval("left = frame + 5 * id")  # one box on two people is one track
    assert evaluate(abreast, walkers(1), 30)["CLR_TP"] == 10


def test_one_person_labelled_in_part(evaluate, caplog):
    truth, tracks = walkers(1, frames=range(1, 13)), walkers(1, frames=range(1, 31))
    assert evaluate(truth, tracks, 30)["CLR_FP"] == 18 and "13 to 30 may not have been labelled" in caplog.text
    assert evaluate(truth, tracks, 30, frames="shared")["HOTA"] == 100


def test_a_result_under_other_frame_numbers(evaluate):
    truth = walkers(1, 1, frames=range(4, 21)).assign(left=lambda rows: 6 * rows["left"])
    with pytest.raises(InputError, match="fit frames 3 later"):
        evaluate(truth, truth.assign(frame=truth["frame"] - 3), 20)


@pytest.mark.parametrize("frames, length", [(range(1, 31, 5), 30), (range(1, 13), 30), (range(1, 13), None)])
def test_only_labelled_frames_are_scored(evaluate, caplog, frames, length):
    truth, tracks = (walkers(1, 1, 1, 1, frames=each).eval("top = 50 * id") for each in (frames, range(1, 31)))
    assert evaluate(truth, tracks, length)["HOTA"] == 100 and "seem not to be labelled" in caplog.text
    assert evaluate(truth, tracks, length, frames="all")["CLR_FP"] == len(tracks) - len(truth)


@pytest.mark.parametrize(
    "truth, tracks, cause",
    [
        ((1, 2), (0, 1), "its 0 is their 1, its 1 is their 2; one counts from 0"),
        ((0, 1), (1, 2), "one counts from 0"),
        ((1, 2), (2, 1), "its 1 is their 2, its 2 is their 1"),
        ((1, 2), (1, 17), "its 17 is their 2"),
    ],
)
def test_classes_under_other_numbers(evaluate, truth, tracks, cause):
    with pytest.raises(InputError, match=cause):
        evaluate(walkers(*truth), walkers(*tracks))


def test_comparing_two_results(tmp_path, capsys):
    truth, a = crowd(np.random.default_rng(0))
    early = a["frame"] < 20
    b = pd.concat([a[early], truth[truth["frame"] >= 20].assign(score=1, **{"class": -1})])
    for path, rows in ("truth/walk/gt/gt.txt", truth), ("a/walk.txt", a), ("b/walk.txt", b):
        write_mot(rows, tmp_path / path)
    truth, a, b, folder = (str(tmp_path / name) for name in ("truth", "a", "b", "switches"))
    main(["eval", truth, b, a, "--switches", folder])
    assert "B - A" in capsys.readouterr().out
    main(["eval", truth, a, b, "--switches", folder, "--json"])
    scores, listed = json.loads(capsys.readouterr().out), pd.read_csv(f"{folder}/switches.csv")
    assert listed["result"].value_counts().to_dict() == {name: scores[name]["COMBINED"]["IDSW"] for name in "AB"}
    own = listed[~listed["shared"]]
    assert 0 < len(own) < len(listed) and own["frame"].min() >= 20
    assert {path.name for path in Path(folder).glob("*.png")} == set(own["picture"])


def test_halves(evaluate, caplog):
    second = walkers(1, frames=range(7, 11)).assign(frame=[1, 2, 3, 4])
    assert evaluate(walkers(1), second, half="val")["HOTA"] == 100 and not caplog.text
    with pytest.raises(InputError, match="did you mean --half val"):
        evaluate(walkers(1), second)
    with pytest.raises(InputError, match="walk.txt, line 5: frame 5 is past the last frame of this half"):
        evaluate(walkers(1), walkers(1), half="val")


def test_late_boxes_are_errors_only_where_the_end_is_known(evaluate):
    longer = walkers(1, frames=range(1, 13))
    assert evaluate(walkers(1), longer, length=None)["CLR_FP"] == 2
    with pytest.raises(InputError, match="line 11: frame 11 is past the last frame, 10"):
        evaluate(walkers(1), longer)


def test_pairing_files(tmp_path):
    for path in ("truth/a/gt/gt.txt", "truth/b/gt/gt.txt", "tracks/a.txt"):
        write_mot(walkers(1), tmp_path / path)
    assert list(score_files(tmp_path / "truth/b/gt/gt.txt", tmp_path / "tracks/a.txt").index) == ["b", "COMBINED"]
    write_mot(walkers(1).assign(score=0), tmp_path / "zeros.txt")
    for truth, tracks, cause in [
        ("truth", "tracks", "lacks b.txt"),
        ("truth", "absent", "absent: no such file"),
        ("truth", "tracks/a.txt", "must be a folder"),
        ("zeros.txt", "tracks/a.txt", "no ground truth that counts"),
    ]:
        with pytest.raises(InputError, match=cause):
            score_files(tmp_path / truth, tmp_path / tracks)


def test_tracks_in_memory_are_checked(tmp_path):
    write_mot(walkers(1), tmp_path / "walk.txt")
    sequences = find_sequences(tmp_path / "walk.txt")
    assert score(sequences, {"walk": pd.DataFrame(columns=COLUMNS)}).at["walk", "CLR_FN"] == 10
    for tracks, cause in [
        ({}, "no tracks for walk"),
        ({"walk": walkers(1, frames=[0])}, "outside its frames"),
        ({"walk": walkers(1, frames=[1, 1])}, "twice"),
        ({"walk": walkers(1).assign(left=np.nan)}, "not finite"),
    ]:
        with pytest.raises(InputError, match=cause):
            score(sequences, tracks)


def test_scoring_and_splits_load_no_torch():
    code = "import sys, mqsmot.evaluation.scoring, mqsmot.data.splits; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@real_data
def test_published_scores():
    ours = score_files(DATA / "trajectories/MOT17/train", DATA / "reference/MOT17-val-tracks", half="val")
    assert ours.loc["COMBINED", ["HOTA", "MOTA", "IDF1", "IDSW"]].round(3).tolist() == [67.718, 77.875, 79.110, 190]
    published = pd.read_csv(DATA / "reference/MOT17-val-scores/pedestrian_detailed.csv", index_col="seq")
    published.columns = published.columns.str.removesuffix("___AUC").str.replace("RHOTA", "OWTA")
    assert list(ours.index) == list(published.index)
    for column in ours:
        scale = 1 if ours[column].dtype.kind == "i" else 100
        np.testing.assert_allclose(ours[column], scale * published[column], rtol=1e-9, err_msg=column)


@real_data
@pytest.mark.parametrize(
    "folder, protocol",
    [
        ("MOT15", "mot15"),
        pytest.param("trajectories/MOT17", "mot17", marks=pytest.mark.slow),
        pytest.param("trajectories/DanceTrack", "plain", marks=pytest.mark.slow),
        pytest.param("trajectories/SportsMOT", "plain", marks=pytest.mark.slow),
    ],
)
def test_ground_truth_scores_100_against_itself(folder, protocol):
    sequences = find_sequences(DATA / folder)
    assert {each.protocol for each in sequences} == {protocol}
    tracks = {each.name: read_mot(Path(each.origin) / "gt/gt.txt").query("score != 0") for each in sequences}
    np.testing.assert_allclose(score(sequences, tracks)[["HOTA", "MOTA", "IDF1"]], 100)
