"""`mqsmot track` on the videos that people bring."""

import copy
import gc
import pickle
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler
from itertools import islice

import av
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from rtsp_camera import rtsp_camera
from test_cli import run
from test_video import beep_of, damage, encode, serving, with_a_beep

from mqsmot import Tracker, track_video
from mqsmot.data.demo import DEMO_CLIP
from mqsmot.data.images import Frame
from mqsmot.data.labels import BOX, read_mot
from mqsmot.data.scenes import generate_scene
from mqsmot.data.video import Video, _locate
from mqsmot.evaluation.metrics import score
from mqsmot.files import InputError
from mqsmot.tracking.drawing import id_colour
from mqsmot.tracking.footage import Footage
from mqsmot.tracking.to_files import follow_footage

SCENE = generate_scene(500, frames=30)
IMAGES = [frame.image for frame in SCENE.frames()]


@pytest.fixture
def track(toy_weights, tmp_path):
    def track(source, *options):
        run("track", source, "--out", tmp_path / "out", "--weights", toy_weights, *options)
        (result,) = tmp_path.glob("out/*.txt")
        return read_mot(result)

    return track


def hota(tracks, scene=SCENE, scale=1):
    return score([scene], {scene.name: tracks.assign(**(tracks[BOX] / scale))}).at["COMBINED", "HOTA"]


def test_a_phone_video_is_tracked_upright(track, tmp_path):
    lying = [np.rot90(image, -1).copy() for image in IMAGES]
    video = encode(tmp_path / "café à 2.MOV", lying, "mjpeg", orientation={"degrees": 90})
    assert hota(track(video, "--video")) > 55 and Video(tmp_path / "out/café à 2.mp4").size == SCENE.size


@pytest.mark.parametrize("size", [(3840, 2160), (2160, 3840), (161, 129), (3, 2), (1, 1)], ids=str)
def test_any_size(size, track, tmp_path):
    (tmp_path / "frames").mkdir()
    for number in (1, 2):
        Image.fromarray(IMAGES[number]).resize(size).save(tmp_path / f"frames/{number}.jpg")
    tracks = track(tmp_path / "frames", "--video", "--set", "detect=0.1")
    assert len(list(Video(tmp_path / "out/frames.mp4"))) == 2
    assert ((tracks["left"] + tracks["width"] / 2) / size[0]).between(-0.5, 1.5).all() and (len(tracks) or size[0] < 9)


def test_a_messy_folder_gives_the_result_of_a_clean_one(track, scene_folder, tmp_path):
    clean = track(scene_folder / "scene 0")
    shutil.rmtree(tmp_path / "out")
    (folder := tmp_path / "my frames").mkdir()
    for number, image in enumerate(IMAGES, 1):
        Image.fromarray(image).convert("RGBA" if number % 2 else "RGB").save(
            folder / f"{number}.{'PNG' if number % 3 else 'png'}"
        )
    for stray in "Thumbs.db", "._1.PNG", "notes.txt":
        (folder / stray).write_text("stray")
    pd.testing.assert_frame_equal(track(folder, "--fps", 10), clean)


def test_a_stride_is_a_slower_camera(track, tmp_path):
    strided = track(encode(tmp_path / "all.mov", IMAGES, "mjpeg"), "--stride", 2)
    shutil.rmtree(tmp_path / "out")
    slow = track(encode(tmp_path / "half.mov", IMAGES[::2], "mjpeg", times=np.arange(15) / 5))
    assert set(strided["frame"]) == set(range(1, 30, 2)) and strided["id"].tolist() == slow["id"].tolist()
    assert strided["id"].nunique() <= SCENE.truth["id"].nunique() + 2


@pytest.mark.parametrize(("fps", "blank", "same"), [(6, 3, True), (6, 12, False), (30, 12, True)])
def test_patience_is_a_time(fps, blank, same, toy_weights):
    tracker = Tracker.from_pretrained(toy_weights, revive=0.3)  # it waits for one second
    empty = generate_scene(500, people=0).read_frame(1)
    found = [tracker.update(image, at / fps) for at, image in enumerate([IMAGES[0]] * 3 + [empty] * blank)]
    assert len(found[2]) and set(found[2].ids).issubset(tracker.state.ids.tolist()) == same


def test_a_stream(track, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    encode(tmp_path / "front door.ts", IMAGES)
    with serving(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as address:
        assert hota(track(f"{address}/front%20door.ts")) > 50 and (tmp_path / "out/front-door.txt").exists()


def test_a_camera_s_password_is_nowhere(track, tmp_path, capsys, caplog):
    with rtsp_camera(encode(tmp_path / "a.ts", IMAGES).read_bytes(), "me:hush") as (host, _):
        address, said = f"rtsp://me:hush@{host}/door/user=me_password=hush.sdp?key=hush", []
        with suppress(SystemExit):  # however the end of the stream is taken
            track(address, "--video")
        for arguments in [
            ["track", address.replace("me:", "you:"), "--out", tmp_path],
            ["track", address, "--out", tmp_path, "--submission", "mot17"],
            ["track", "a.ts", address, "--out", tmp_path],
            ["eval", address, tmp_path],
            ["train", address, "--out", tmp_path],
        ]:
            with pytest.raises(SystemExit) as error:
                run(*arguments)
            said.append(str(error.value))
    written = [path for path in tmp_path.glob("out/**/*") if path.is_file()]
    assert hota(read_mot(next(tmp_path.glob("out/door*.txt")))) > 45
    assert "hush" not in str([said, capsys.readouterr(), caplog.text, written, [path.read_bytes() for path in written]])


@pytest.mark.parametrize("folder", [False, True])
def test_results_keep_their_frame_numbers_after_damage(folder, track, tmp_path):
    (tmp_path / "in").mkdir()
    video = damage(encode(tmp_path / "in/a.mov", IMAGES, "mjpeg"), 9)
    tracks = track(video.parent if folder else video)
    assert set(range(1, 31)) - set(tracks["frame"]) == {10} and hota(tracks) > 55


@pytest.mark.parametrize("bits", [10, 12])
def test_deep_frames_give_the_tracks_of_8_bits(bits, track, toy_weights, tmp_path):
    greys = [np.asarray(Image.fromarray(image).convert("L")) for image in IMAGES[:6]]
    greys[3] = greys[3] // 8  # a frame that, by itself, would seem to have fewer bits
    deep, results, online = [grey.astype(np.uint16) << (bits - 8) for grey in greys], [], []
    for frames in greys, deep:
        (folder := tmp_path / str(frames[0].dtype) / "frames").mkdir(parents=True)
        for number, frame in enumerate(frames, 1):
            Image.fromarray(frame).save(folder / f"{number}.png")
        results.append(track(folder, "--set", "detect=0.1"))
        tracker = Tracker.from_pretrained(toy_weights, detect=0.1)
        online.append([tracker.update(frame).boxes.tolist() for frame in frames])
    assert len(results[0]) and results[0].equals(results[1]) and online[0] == online[1]


@pytest.mark.parametrize(
    ("options", "beep"), [([], 2), (["--half", "val"], 0.4), (["--stride", 3, "--fill"], 2), (["--fps", 5], None)]
)
def test_the_painted_film_keeps_the_sound(options, beep, track, tmp_path):
    track(with_a_beep(tmp_path / "a.mp4", "aac", 16_000), "--video", *options)
    with av.open(str(film := tmp_path / "out/a.mp4")) as container:
        assert beep_of(film) == (beep, beep + 0.5) if beep else not container.streams.audio


def test_the_painted_films_of_a_folder_keep_their_shape(track, tmp_path):
    (tmp_path / "in").mkdir()
    encode(tmp_path / "in/a.mp4", IMAGES[:2], aspect=2)
    track(tmp_path / "in", "--video")
    assert Video(tmp_path / "out/a.mp4").pixel_aspect == 2


def test_filling_crosses_the_stride_in_text_film_and_table(track, toy_weights, scene_folder, tmp_path):
    source = scene_folder / "scene 0"
    online, filled = track(source, "--stride", 2), track(source, "--stride", 2, "--fill", "--video")
    assert set(filled["frame"]) == set(range(1, 30)) and hota(filled) > hota(online) + 15
    assert len(filled.merge(online)) == len(online)  # no row was changed
    one = filled[filled["id"] == 1].set_index("frame")[BOX]
    np.testing.assert_allclose(one.loc[2], (one.loc[1] + one.loc[3]) / 2, atol=0.011)

    result = track_video(source, Tracker.from_pretrained(toy_weights), stride=2, fill=True)
    np.testing.assert_allclose(result.table[["frame", "id", "left"]], filled[["frame", "id", "left"]], atol=0.01)
    np.testing.assert_allclose(result.table["time"], (result.table["frame"] - 1) / 10)
    frames, film = list(result.frames()), list(Video(tmp_path / "out/scene 0.mp4"))
    assert len(frames) == len(film) == 30 and (frames[1].image == id_colour(1)).all(axis=2).any()
    differences = [np.abs(film[1].image.astype(int) - other).mean() for other in (frames[1].image, IMAGES[1])]
    assert differences[0] < differences[1]


def test_filling_crosses_an_occlusion(track, tmp_path, monkeypatch):
    "The gap is scripted, since whether a toy model lets go of someone depends on how its training rounded."
    step, calls = Tracker.step, []

    def blind_in_frames_4_and_5(*args, **kwargs):
        calls.append(tracks := step(*args, **kwargs))
        rows = slice(0 if len(calls) % 7 in (4, 5) else None)
        return type(tracks)(tracks.ids[rows], tracks.boxes[rows], tracks.scores[rows], tracks.labels[rows])

    monkeypatch.setattr(Tracker, "step", blind_in_frames_4_and_5)
    video = encode(tmp_path / "a.mov", [IMAGES[0]] * 7, "mjpeg")
    assert set(track(video)["frame"]) == {1, 2, 3, 6, 7}
    assert set(track(video, "--fill")["frame"]) == set(range(1, 8))
    assert track(video, "--set", "detect=1", "--fill", "--video").empty


def test_update_takes_the_items_of_a_video(toy_weights, tmp_path):
    video, trackers = (
        Video(encode(tmp_path / "a.mp4", IMAGES[:4])),
        [Tracker.from_pretrained(toy_weights) for _ in "ab"],
    )
    for item in video:
        np.testing.assert_array_equal(trackers[0].update(item).boxes, trackers[1].update(*item).boxes)
    with pytest.raises(InputError, match="cannot follow 0.3"):  # so the items' times were used
        trackers[0].update(IMAGES[0], 0.1)
    with pytest.raises(InputError, match="not this tuple"):
        trackers[0].update((IMAGES[0], 1.0))


@pytest.mark.parametrize("shipped", [False, True])
def test_a_copied_tracker_goes_on_as_the_original(shipped, toy_weights):
    images = [frame.image for frame in islice(Video(DEMO_CLIP), 2)] if shipped else IMAGES
    tracker = Tracker.from_pretrained(None if shipped else toy_weights)
    tracker.update(images[0])
    copies = [copy.deepcopy(tracker), pickle.loads(pickle.dumps(tracker))]
    expected = tracker.update(images[1])
    for each in copies:
        tracks = each.update(images[1])
        assert len(tracks) and (tracks.ids == expected.ids).all() and (tracks.boxes == expected.boxes).all()


def test_a_webcam(track, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.platform", "linux")
    assert _locate("webcam:2") == ("/dev/video2", "v4l2")
    stand_in = encode(tmp_path / "camera.mkv", IMAGES)
    monkeypatch.setattr("mqsmot.data.video._locate", lambda _: (str(stand_in), None))
    assert hota(track("webcam:2")) > 50 and (tmp_path / "out/webcam-2.txt").exists()
    with pytest.raises(SystemExit, match="filling needs the end"):
        track("webcam:2", "--fill")


def test_a_cut_video_keeps_its_frames_and_the_earlier_result(track, tmp_path):
    video = encode(tmp_path / "walk.mov", IMAGES, "mjpeg")
    whole = track(video, "--video")
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    with pytest.raises(SystemExit, match="breaks off.*partial result"):
        track(video, "--video")
    part = read_mot(tmp_path / "out/walk.partial.txt")
    assert 10 < part["frame"].max() == len(list(Video(tmp_path / "out/walk.partial.mp4"))) < 20
    assert read_mot(tmp_path / "out/walk.txt").equals(whole) and len(list(Video(tmp_path / "out/walk.mp4"))) == 30


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_stopped_run_keeps_its_frames(how, toy_weights, tmp_path):
    video, partial = encode(tmp_path / "long.mp4", IMAGES * 100), tmp_path / "out/long.partial.txt"
    command = [sys.executable, "-m", "mqsmot", "track", video, "--out", partial.parent, "--weights", toy_weights]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not (partial.exists() and partial.stat().st_size > 2000):
            time.sleep(0.02)
        process.send_signal(how)
        said = process.stderr.read()
    assert process.returncode != 0 and (how == signal.SIGKILL or "the partial result" in said)
    assert read_mot(partial)["frame"].max() > 5 and not (tmp_path / "out/long.txt").exists()


def test_no_result_lands_on_an_input(toy_weights, tmp_path):
    (tmp_path / "walk/gt").mkdir(parents=True)
    (tmp_path / "walk/gt/gt.txt").write_text("1,1,5,5,20,40\n")
    video = encode(tmp_path / "walk/walk.mp4", IMAGES[:2])
    before = video.read_bytes()
    for source in video, video.parent:
        with pytest.raises(SystemExit, match="would overwrite"):
            run("track", source, "--out", video.parent, "--weights", toy_weights, "--video")
    assert video.read_bytes() == before


def test_results_in_pandas_supervision_and_html(toy_weights):
    tracker = Tracker.from_pretrained(toy_weights)
    tracker.network.config = tracker.network.config.set({"model.names": ["<b>007"]})
    table = track_video(SCENE, tracker).table
    tracks = tracker.update(IMAGES[-1], 99)
    detections = tracks.to_supervision()
    assert set(table["name"]) == set(detections["class_name"]) == {"<b>007"} and "<b>" not in tracks._repr_html_()
    assert (detections.xyxy == tracks.boxes).all() and (detections.tracker_id == tracks.ids).all()

    nobody = track_video(SCENE, Tracker.from_pretrained(toy_weights, detect=1))
    assert nobody.table.empty and list(nobody.table) == list(table) and len(list(nobody.frames())) == 30


def test_limits(toy_weights, monkeypatch):
    tracker = Tracker.from_pretrained(toy_weights)
    with pytest.raises(InputError, match="past the limit of 80 million pixels"):
        tracker.update(np.broadcast_to(np.uint8(0), (10_000, 10_000, 3)))
    monkeypatch.setattr("mqsmot.tracking.tracker.MAX_TRACKS", 1)
    with pytest.raises(InputError, match="tracks are past the limit"):
        tracker.update(IMAGES[0])


@pytest.mark.slow
def test_nothing_grows_over_20000_frames(toy_weights):
    "The work of a frame depends only on the tracks, so with these and the memory bounded, the time is too."
    tracker, held = Tracker.from_pretrained(toy_weights), []
    frames = (Frame(IMAGES[number % 30], number / 10) for number in range(20_000))  # new people in every round
    results = follow_footage(tracker, Footage("long", frames, 20_000, 10))
    for _ in range(4):
        most = max(len(tracker.state) for _ in islice(results, 4900))
        tracemalloc.start()
        newest = [tracks.ids.max(initial=0) for _, _, tracks in islice(results, 100)][-1]
        gc.collect()
        grown = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        held.append(sum(each.nbytes for each in gc.get_objects() if type(each) is torch.Tensor and not each.is_meta))
        assert most < 20 and grown < 200_000
    assert newest > 500 and max(held) - min(held) < 1_000_000
