"""A command replaces only what mqsmot wrote, one at a time, and never reads that as footage or labels."""

import shutil

import pytest
from test_cli import run
from test_video import encode

from mqsmot.data.scenes import generate_scene
from mqsmot.data.sequences import find_sequences
from mqsmot.model.checkpoints import save_network
from mqsmot.model.network import Network
from mqsmot.presets import TOY

IMAGES = [frame.image for frame in generate_scene(500, frames=3).frames()]
LABELS = "1,1,5,5,20,40,1,1,1\n"


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    "Untrained weights that report something in every frame."
    path = tmp_path_factory.mktemp("eager") / "weights.safetensors"
    save_network(Network(TOY.set({"tracking.detect": 0, "tracking.keep": 0, "model.queries": 2})), path)
    return path


@pytest.fixture
def track(eager, tmp_path, monkeypatch):
    "Runs `track` in a folder that holds `raw/walk.mp4` and an empty `out`."
    monkeypatch.chdir(tmp_path)
    for name in "raw", "out":
        (tmp_path / name).mkdir()
    encode(tmp_path / "raw/walk.mp4", IMAGES)
    return lambda source, out, *options: run("track", source, "--out", out, "--weights", eager, *options)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("kind", ["file", "folder", "dangling link"])
@pytest.mark.parametrize("name", ["walk.txt", "walk.mp4", "walk.partial.txt", "walk.partial.mp4"])
def test_what_is_not_ours_is_refused_before_any_work(name, kind, track, tmp_path):
    encode(tmp_path / "raw/a.mp4", IMAGES)  # is tracked first
    path = tmp_path / "out" / name
    {"file": lambda: path.write_text(LABELS), "folder": path.mkdir, "dangling link": lambda: path.symlink_to("x")}[
        kind
    ]()
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=f"would overwrite out.{name}"):
        track("raw", "out", "--video")
    assert contents(tmp_path) == before


def test_a_result_is_replaced_wherever_its_folder_went_until_it_is_edited(track, tmp_path):
    track("raw/walk.mp4", "out", "--video")
    shutil.copytree("out", "copy", copy_function=shutil.copyfile)
    shutil.move("out", "moved")
    for name in "copy", "moved":
        track("raw/walk.mp4", name, "--video", "--stride", 2)
        assert "\n2," not in (tmp_path / name / "walk.txt").read_text()
    result = tmp_path / "copy/walk.txt"
    result.write_text(corrected := result.read_text().replace("1,1,", "1,9,", 1))  # of the same size
    with pytest.raises(SystemExit, match="has been changed since"):
        track("raw/walk.mp4", "copy")
    assert result.read_text() == corrected


def test_a_result_is_no_truth_until_it_is_edited(track, tmp_path):
    track("raw", "raw")
    with pytest.raises(SystemExit, match="no ground truth"):
        run("eval", "raw", "raw")
    (tmp_path / "raw/walk.txt").write_text(LABELS)
    assert len(find_sequences("raw")[0].truth) == 1


@pytest.mark.parametrize("out", ["raw/out", "raw"])
def test_a_painted_film_is_no_footage(out, track, tmp_path):
    (tmp_path / "raw/walk.mp4").rename(tmp_path / "raw/gt.mov")  # its result is named like a sequence's labels
    encode(tmp_path / "raw/other.mov", IMAGES)
    for _ in range(2):
        track("raw", out, "--video")
    assert [(each.name, each.truth) for each in find_sequences("raw")] == [("gt", None), ("other", None)]
    with pytest.raises(SystemExit, match="its own source"):
        track(f"{out}/gt.mp4", out, "--video")
