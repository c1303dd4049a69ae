import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch

from mqsmot.backends.precision import best_device
from mqsmot.cli import main
from mqsmot.data.demo import DEMO_CLIP
from mqsmot.data.labels import read_mot
from mqsmot.data.video import Video
from mqsmot.files import InputError
from mqsmot.model.checkpoints import load_network, save_network


def run(*arguments):
    main([str(argument) for argument in arguments])


def failure(*arguments, **environment):
    "The one line that a failing command prints."
    command = [sys.executable, "-m", "mqsmot", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment, timeout=200)
    assert done.returncode != 0 and done.stdout == ""
    (line,) = done.stderr.splitlines()
    return line


@pytest.mark.parametrize("half", [[], ["--half", "val"]])
def test_track_then_eval(half, toy_weights, scene_folder, tmp_path, capsys):
    run("track", scene_folder, "--out", tmp_path, "--weights", toy_weights, "--video", *half)
    assert len(list(Video(tmp_path / "scene 0.mp4"))) == (14 if half else 30)
    capsys.readouterr()
    run("eval", scene_folder, tmp_path, "--json", *half)
    scores = json.loads(capsys.readouterr().out)
    assert list(scores) == ["scene 0", "scene 1", "scene 2", "COMBINED"]
    assert scores["COMBINED"]["HOTA"] > 55 and isinstance(scores["COMBINED"]["IDSW"], int)


def test_a_folder_of_frames_gives_the_result_of_its_sequence(toy_weights, scene_folder, tmp_path):
    shutil.copytree(scene_folder / "scene 0/img1", tmp_path / "vidéo v1.2")
    run(
        "track",
        tmp_path / "vidéo v1.2",
        "--out",
        tmp_path,
        "--weights",
        toy_weights,
        "--video",
        "--set",
        "frame_rate=30",
    )
    run("track", scene_folder / "scene 0", "--out", tmp_path, "--weights", toy_weights)
    assert (tmp_path / "vidéo v1.2.txt").read_text() == (tmp_path / "scene 0.txt").read_text() != ""
    assert (tmp_path / "vidéo v1.2.mp4").exists()


def test_nobody_gives_an_empty_result(toy_weights, scene_folder, tmp_path):
    run("track", scene_folder / "scene 0", "--out", tmp_path, "--weights", toy_weights, "--set", "detect=1")
    assert read_mot(tmp_path / "scene 0.txt").empty


def test_train_validates_and_keeps_earlier_runs(scene_folder, tmp_path, capsys):
    arguments = ["train", scene_folder, "--out", tmp_path / "run", "--half", "train", "--preset", "toy"]
    run(*arguments, "--set", "training.steps=2")
    assert "validation HOTA" in capsys.readouterr().out and (tmp_path / "run/curves.png").exists()
    weights = (tmp_path / "run/weights.safetensors").read_bytes()
    with pytest.raises(SystemExit, match="differs in training.steps"):
        run(*arguments, "--set", "training.steps=3")
    assert (tmp_path / "run/weights.safetensors").read_bytes() == weights

    run("train", scene_folder, "--out", tmp_path / "more", "--weights", tmp_path / "run", "--set", "motion.model=tpm")
    assert json.loads((tmp_path / "more/run.json").read_text())["settings"]["model.trunk"] == "toy"


def test_training_again_keeps_tuned_weights(scene_folder, tmp_path):
    arguments = ["train", scene_folder, "--out", tmp_path, "--preset", "toy", "--set", "training.steps=2"]
    run(*arguments)
    save_network(load_network(tmp_path, {"tracking.detect": 0.15}), tmp_path / "weights.safetensors")
    run(*arguments)
    assert load_network(tmp_path).config.tracking.detect == 0.15


def test_the_published_scores(data_root, capsys):
    run(
        "eval",
        data_root / "trajectories/MOT17/train",
        data_root / "reference/MOT17-val-tracks",
        "--half",
        "val",
        "--json",
    )
    scores = json.loads(capsys.readouterr().out)["COMBINED"]
    assert [scores[name] for name in ("HOTA", "MOTA", "IDF1", "IDSW")] == [67.718, 77.875, 79.110, 190]


def test_a_missing_file(tmp_path):
    assert "gone.mp4: No such file" in failure("track", tmp_path / "gone.mp4", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["notes.txt", "notes.mp4"])
def test_a_file_that_is_no_video(name, tmp_path):
    (tmp_path / name).write_text("shopping list\n" * 100)
    line = failure("track", tmp_path / name, "--out", tmp_path / "out")
    assert name in line and "video" in line


@pytest.mark.slow  # the hub's client tries for half a minute
def test_a_hub_that_cannot_be_reached(tmp_path):
    with socket.socket() as closed:  # ours, and bound but not listening
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        line = failure("track", DEMO_CLIP, "--out", tmp_path / "out", **hub)
    assert "Hugging Face hub" in line and "refused" in line
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--weights", "nothing.safetensors"], "nothing.safetensors: no such file"),
        (["--weights", DEMO_CLIP], "not an mqsmot checkpoint"),
        (["--set", "detcet=0.5"], "did you mean tracking.detect"),
        (["--set", "detect=50"], "less than or equal to 1"),
        (["--device", "gpu"], "no device 'gpu'; it can be cpu"),
        (["--device", "cuda:99"], "no device cuda:99"),
    ],
)
def test_bad_options(arguments, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run("track", DEMO_CLIP, "--out", tmp_path, *arguments)


def test_a_card_without_kernels_leaves_the_work_to_the_cpu(monkeypatch, caplog):
    card = {"is_available": True, "device_count": 1, "get_device_name": "GTX 1080", "get_device_capability": (6, 1)}
    card["get_arch_list"] = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
    for name in card:
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: card[name])
    assert [best_device().type for _ in range(2)] == ["cpu", "cpu"]
    assert len(caplog.messages) == 1 and "no kernels for the GTX 1080, so the CPU" in caplog.text
    with pytest.raises(InputError, match="no kernels for the GTX 1080"):
        best_device("cuda")

    card["get_device_capability"] = (8, 9)
    assert best_device() == torch.device("cuda:0")
    monkeypatch.setattr("mqsmot.cli._train", lambda _: chosen.append(best_device().type))
    chosen = []
    for option in ["--device", "cpu"], []:
        run("train", "data", "--out", "out", *option)
    assert chosen == ["cpu", "cuda"]


def test_help_loads_no_heavy_library():
    check = (
        "import sys, mqsmot.cli; mqsmot.cli.build_parser(); assert not {'torch', 'pandas', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
