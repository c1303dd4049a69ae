from dataclasses import replace
from zipfile import ZipFile

import pytest

from mqsmot.data.scenes import generate_scene
from mqsmot.files import InputError
from mqsmot.tracking.to_files import write_submission

NAMES = {
    "mot17": [f"MOT17-{number:02d}-FRCNN" for number in range(1, 15)],
    "mot20": [f"MOT20-{number:02d}" for number in range(1, 9)],
    "dancetrack": [f"dancetrack{number:04d}" for number in range(35)],
    "sportsmot": [f"v_-6Os_6HzwCs_c{number:03d}" for number in range(150)],
}
SCENE = generate_scene(0, frames=3)


def sequences(names):
    return [replace(SCENE, name=name, truth=None) for name in names]


def tracked(folder, names):
    "A result for each name, whose only id is its place in `names`."
    for number, name in enumerate(names, 1):
        (folder / f"{name}.txt").write_text(f"3,{number},-1.5,2,3,4,0.5,1,0.7\n")
    return sequences(names)


def contents(path):
    with ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def line(number):
    return f"3,{number},-1.50,2.00,3.00,4.00,0.5,-1,-1,-1\n"


@pytest.mark.parametrize(("benchmark", "folder"), [("mot20", ""), ("dancetrack", "tracker/"), ("sportsmot", "")])
def test_layout(tmp_path, benchmark, folder):
    names = NAMES[benchmark]
    (tmp_path / "notes.txt").write_text("not a result")
    out = write_submission(benchmark, tmp_path, tracked(tmp_path, names), tmp_path / "new" / "out.zip")
    assert contents(out) == {f"{folder}{name}.txt": line(number) for number, name in enumerate(names, 1)}


@pytest.mark.parametrize(("given", "done"), [([""], ""), (["-SDP"], "-SDP"), (["-DPM", "-FRCNN", "-SDP"], "-FRCNN")])
def test_one_mot17_result_serves_all_three_detectors(tmp_path, given, done):
    stems = {f"MOT17-{number:02d}": number for number in range(1, 15)}
    tracked(tmp_path, [stem + done for stem in stems])
    copies = sequences(stem + ending for stem in stems for ending in given)
    assert contents(write_submission("mot17", tmp_path, copies, tmp_path / "out.zip")) == {
        f"{stem}-{detector}.txt": line(number) for stem, number in stems.items() for detector in ("DPM", "FRCNN", "SDP")
    }


def test_a_sequence_without_tracks_is_an_empty_file(tmp_path):
    given = tracked(tmp_path, NAMES["mot20"])
    (tmp_path / "MOT20-04.txt").write_text("")
    assert contents(write_submission("mot20", tmp_path, given, tmp_path / "out.zip"))["MOT20-04.txt"] == ""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "no MOT20-08.txt"),
        ("4,1,0,0,5,5\n", "past the last frame"),
        ("1,1,0,0,5,5\n1,1,9,9,5,5\n", "twice"),
        ("1,1,0,0,5,5,0.9,3,-1,-1\n", "only people"),
    ],
)
def test_a_bad_result_leaves_the_earlier_zip(tmp_path, text, cause):
    given = tracked(tmp_path, NAMES["mot20"])
    out = write_submission("mot20", tmp_path, given, tmp_path / "out.zip")
    before = out.read_bytes()
    (tmp_path / "MOT20-08.txt").unlink()
    if text:
        (tmp_path / "MOT20-08.txt").write_text(text)
    with pytest.raises(InputError, match=cause):
        write_submission("mot20", tmp_path, given, out)
    assert out.read_bytes() == before


@pytest.mark.parametrize(
    ("benchmark", "names", "out", "cause"),
    [
        ("mot17", NAMES["mot17"][:7], "out.zip", "14 train and test sequences, but 7"),
        ("dancetrack", NAMES["dancetrack"][:25], "out.zip", "35 test"),
        ("mot20", NAMES["mot17"], "out.zip", "not a sequence of mot20"),
        ("kitti", [], "out.zip", "no benchmark"),
        ("mot20", NAMES["mot20"], "MOT20-01.txt", "ends in .zip"),
    ],
)
def test_refusals(tmp_path, benchmark, names, out, cause):
    with pytest.raises(InputError, match=cause):
        write_submission(benchmark, tmp_path, tracked(tmp_path, names), tmp_path / out)
