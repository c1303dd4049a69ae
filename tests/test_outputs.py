"""A command replaces only what mqsmot wrote, one at a time, and never reads that as footage or labels."""

import random
import resource
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from matplotlib.figure import Figure
from test_cli import run
from test_video import encode

from mqsmot.data.labels import read_mot
from mqsmot.data.scenes import generate_scene, write_sequence
from mqsmot.data.sequences import _search, find_sequences
from mqsmot.files import MARKS, InputError, OutputError, atomic, claim, is_own
from mqsmot.lab.laboratory import Lab
from mqsmot.lab.tasks import Task
from mqsmot.model.checkpoints import load_network, read_tensors, save_network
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


@pytest.fixture
def commands(track, eager, tmp_path, monkeypatch):
    "For each command that writes: the arguments that send it to `out`, and a file that it writes there."
    write_sequence(generate_scene(500, frames=3), tmp_path / "scene")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    program = SimpleNamespace(save=lambda path, **_: path.write_bytes(b"graph"))
    monkeypatch.setattr("torch.onnx.export", lambda *_, **__: program)  # the real one takes long

    def arguments(name, out="out"):
        return {
            "track": (["raw", "--out", out, "--weights", eager, "--video"], "walk.txt"),
            "train": (
                ["scene", "--out", out, "--preset", "toy", "--set", "training.steps=1", "training.batch=1"],
                "curves.png",
            ),
            "tune": (
                ["scene", "--out", f"{out}/tuned.safetensors", "--weights", eager, "--trials", 1],
                "tuned.safetensors",
            ),
            "export": (["--out", f"{out}/a.onnx", "--weights", eager, "--width", 32, "--height", 32], "a.onnx"),
        }[name]

    return arguments


COMMANDS = ["track", "train", "tune", "export"]


def forbid_work(monkeypatch):
    monkeypatch.setattr(Network, "encode", lambda *_: pytest.fail("the work began"))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_replaces_only_its_own(name, commands, tmp_path, monkeypatch):
    arguments, output = commands(name)
    for _ in range(2):
        run(name, *arguments)
    assert is_own(path := tmp_path / "out" / output) and [each.name for each in path.parent.glob(".*")] == [MARKS]
    path.write_text("mine")
    forbid_work(monkeypatch)
    for _ in range(2):  # edited, and then the user's from the start
        before = contents(path.parent)
        with pytest.raises(SystemExit, match=output):
            run(name, *arguments)
        assert contents(path.parent) == before
        for each in path.parent.iterdir():
            shutil.rmtree(each) if each.is_dir() else each == path or each.unlink()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_place_that_cannot_be_written_is_found_before_the_work(name, commands, monkeypatch):
    forbid_work(monkeypatch)
    with pytest.raises(SystemExit, match="walk.mp4/out: cannot write"):
        run(name, *commands(name, "raw/walk.mp4/out")[0])


@contextmanager
def other_writer(path):
    "A process that is in the middle of writing `path`, and is killed when the block ends."
    script = "import pathlib, sys, mqsmot.files as f\nwith f.writing(pathlib.Path(sys.argv[1])) as half:\n"
    script += "  half.write_text('half'); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as process:
        assert process.stdout.readline()
        try:
            yield
        finally:
            process.kill()


@pytest.mark.parametrize("name", COMMANDS)
def test_one_writer_at_a_time_and_nothing_left_of_a_killed_one(name, commands, tmp_path):
    arguments, output = commands(name)
    with other_writer(tmp_path / "out" / output), pytest.raises(SystemExit, match="another mqsmot is writing"):
        run(name, *arguments)
    assert list(tmp_path.glob("out/.*/*/new*"))
    with other_writer(tmp_path / "out/another name.txt"):
        run(name, *arguments)
    run(name, *arguments)
    assert [each.name for each in tmp_path.glob("out/.*")] == [MARKS]


def test_claims_exclude_each_other_under_contention(tmp_path):
    inside, wins = [], []

    def contend(number):
        with suppress(OutputError), claim(tmp_path / "shared"), atomic(tmp_path / "shared") as scratch:
            inside.append(number)
            scratch.write_text(str(number))
            wins.append(inside == [number])
            inside.remove(number)
        with claim(own := tmp_path / str(number)), atomic(own) as scratch:
            scratch.touch()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(contend, range(100)))
    assert wins and all(wins) and len(list(tmp_path.iterdir())) == 102


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(OutputError, match="would overwrite"), claim(path := tmp_path / "a"), atomic(path) as scratch:
        scratch.write_text("result")
        path.write_text("mine")
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "room", "path"), [("track", 200, "walk.partial.txt"), ("train", 9999, "state.safetensors")]
)
def test_a_full_disk_names_its_path(name, room, path, commands, tmp_path):
    arguments = [each for each in commands(name)[0] if each != "--video"]
    run(name, *["elsewhere" if each == "out" else each for each in arguments])  # fills the caches
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # as on a full disk, a write ends half done
    try:
        with pytest.raises(SystemExit, match=f"out/{path}: cannot write"), redirect_stderr(StringIO()):
            run(name, *arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for left in tmp_path.glob("out/[!.]*"):
        assert is_own(left) and left.read_text().endswith(",-1\n") and len(read_mot(left))


def test_a_run_without_marks_resumes_and_is_tuned_in_place(commands, tmp_path):
    "As a run of 0.2.0 has none."
    run("train", *commands("train")[0])
    shutil.rmtree(tmp_path / "out" / MARKS)
    (tmp_path / "out/run.json").unlink()  # as after a kill, so that everything is written again
    run("train", *commands("train")[0])
    assert all(map(is_own, tmp_path.glob("out/[!.]*"))) and (tmp_path / "out/run.json").exists()
    with pytest.raises(InputError, match="no sequences here"):  # the curves are no frame
        find_sequences("out")

    save_network(load_network(Path("out"), {"tracking.detect": 1}), tmp_path / "deaf.safetensors")
    shutil.copy("deaf.safetensors", "out/weights.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        better = pd.DataFrame([{"detect": 0.5, "keep": 0.5, "revive": 0.5, "patience": 3, "HOTA": 99.0}])
        patch.setattr("mqsmot.evaluation.tuning.search", lambda *_, **__: better)
        run("tune", "scene", "--weights", "out")
    assert load_network(Path("out")).config.tracking.detect == 0.5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_weights_stay_mapped(eager):
    "Windows cannot replace a file while it is."
    tensors, _ = read_tensors(eager)
    assert tensors and str(eager) not in Path("/proc/self/maps").read_text()


def draw(out, name="figure-2.1"):
    "Make a figure and the table of its values, as an experiment does."
    Lab("toy", out=out).figure(name)(lambda: (Figure(figsize=(1, 1)), pd.DataFrame({"row": ["a"], "value": [1]})))


@pytest.mark.parametrize("name", ["tables/figure-2.1.csv", "repeats/figure-2.1.csv", "figures/figure-2.1.png"])
def test_the_lab_replaces_only_its_own(name, tmp_path, monkeypatch):
    draw(tmp_path)
    for marks in list(tmp_path.glob(f"*/{MARKS}")):
        shutil.rmtree(marks)  # as 0.2.0 left it
    draw(tmp_path)
    assert [is_own(each) for each in tmp_path.glob("*/[!.]*")] == [True] * 6
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    with path.open("ab") as file:
        file.write(b"mine")
    mine = path.read_bytes()
    monkeypatch.setattr(Lab, "complete", lambda *_: pytest.fail("the work began"))
    with pytest.raises(OutputError, match=f"overwrite .*{name}"):
        Lab("toy", out=tmp_path).figure("figure-2.1")(lambda: pytest.fail("the work began"))
    with pytest.raises(SystemExit, match=f"overwrite .*{name}"):
        run("reproduce", "figure-2.1", "--scale", "toy", "--out", tmp_path)
    assert path.read_bytes() == mine


def test_the_user_s_plot_is_not_taken_for_the_lab_s(tmp_path):
    (tmp_path / "figures").mkdir()
    for suffix in "png", "pdf":
        Figure().savefig(tmp_path / f"figures/figure-2.1.{suffix}")
    with pytest.raises(OutputError, match="would overwrite"):
        draw(tmp_path)


def test_one_reproduce_at_a_time_and_one_worker_for_each_run(tmp_path):
    with other_writer(tmp_path / "README.md"), pytest.raises(SystemExit, match="another mqsmot is writing"):
        run("reproduce", "table-4.3", "--scale", "toy", "--out", tmp_path)
    lab = Lab("toy", out=tmp_path)
    task = Task(lab.archive, lab.run_of("table-5.5", "MQS"))
    with other_writer(lab.archive.work(task.job)), pytest.raises(OutputError, match="another mqsmot is writing"):
        task()


class Household:
    "A folder tree in which a user and mqsmot take turns at random."

    FOLDERS = [".", "raw", "out", "raw/out", "scene", "scene/gt", "scene/img1"]
    NAMES = ["walk.txt", "walk.mp4", "walk.partial.txt", "walk.partial.mp4", "gt.txt", "scene.txt", "curves.png"]
    NAMES += ["run.json", "weights.safetensors", "state.safetensors", "tuned.safetensors", "a.onnx"]
    NAMES += ["tables/figure-2.1.md", "figures/figure-2.1.png"]

    def __init__(self, seed, commands):
        self.choose, self.commands, self.ended = random.Random(seed).choice, commands, Counter()
        encode(Path("raw/gt.mov"), IMAGES)
        self.theirs = {path: path.read_bytes() for path in self.files()}

    def files(self):
        return sorted(path for path in Path().rglob("*") if path.is_file() and "/." not in f"/{path}")

    def put(self, path, data):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        self.theirs[path] = data

    def create(self):
        path = Path(self.choose(self.FOLDERS), self.choose(self.NAMES))
        like = {".mp4": "raw/gt.mov", ".png": "scene/img1/000001.png"}.get(path.suffix)
        self.put(path, Path(like).read_bytes() if like else LABELS.encode())

    def edit(self):
        if results := [path for path in self.files() if path not in self.theirs]:
            path = self.choose(results)
            self.put(path, path.read_bytes() + b"\n")

    def delete(self):
        if extras := [
            path for path in self.files() if any(map(path.match, self.NAMES)) and path != Path("scene/gt/gt.txt")
        ]:
            (path := self.choose(extras)).unlink()
            self.theirs.pop(path, None)
            if path == Path("raw/walk.mp4"):
                self.put(path, Path("raw/gt.mov").read_bytes())

    def copy(self):
        source, target = self.choose([(Path("out"), Path("raw/out")), (Path("raw/out"), Path("out"))])
        if source.exists():
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(source, target)
            kept = {path: data for path, data in self.theirs.items() if target not in path.parents}
            copied = {target / path.relative_to(source): kept[path] for path in kept if source in path.parents}
            self.theirs = kept | copied

    def command(self):
        name, out = (
            self.choose([*COMMANDS, "lab", *["track"] * 6]),
            self.choose([*self.FOLDERS, *["out", "raw", "raw/out"] * 2]),
        )
        arguments = [out] if name == "lab" else self.commands(name, out)[0]
        if name == "track":
            source = self.choose(
                ["raw", "raw", "scene", *(path for path in self.files() if path.suffix in (".mp4", ".mov"))]
            )
            arguments = [
                source,
                *arguments[1:-1],
                *self.choose([[], ["--video"], ["--video", "--fill", "--stride", 2]]),
            ]
        try:
            draw(out) if name == "lab" else run(name, *arguments)
            self.ended["done"] += 1
        except (SystemExit, InputError) as error:
            self.ended["refused" if "overwrite" in str(error) else "failed"] += 1
        changed = [path for path, data in self.theirs.items() if not path.exists() or path.read_bytes() != data]
        assert not changed, f"{name} {arguments} changed the user's {changed}"
        for origin in _search(Path("raw"), set()):
            assert origin.is_dir() or origin in self.theirs, f"took a result for footage: {origin}"
            with suppress(InputError):
                labelled = origin.is_file() and find_sequences(origin)[0].truth is not None
                assert not labelled or origin.with_suffix(".txt") in self.theirs, f"took a result for labels: {origin}"

    def live(self, turns):
        for _ in range(turns):
            self.choose([self.create, self.edit, self.delete, self.copy, *[self.command] * 5])()


@pytest.mark.parametrize("seed", range(2))
def test_no_file_of_the_user_s_ever_changes(seed, commands):
    household = Household(seed, commands)
    household.live(50)
    assert household.ended["done"] > 10 and household.ended["refused"] > 0


@pytest.mark.parametrize(
    ("guard", "broken", "finding"),
    [
        ("mqsmot.files.os.path.lexists", lambda _: False, "changed the user's"),
        ("mqsmot.files.is_own", lambda _: True, "changed the user's"),  # edits go unnoticed
        ("mqsmot.data.sequences.is_own", lambda _: False, "took a result"),
    ],
    ids=["no refusal", "no digest", "no mark is read"],
)
def test_the_household_finds_a_broken_guard(guard, broken, finding, commands, monkeypatch):
    monkeypatch.setattr(guard, broken)
    with pytest.raises(AssertionError, match=finding):
        Household(0, commands).live(200)
