"""Frames and their labels belong together: numbers, times, frames without labels, and copies."""

import shutil

import av
import numpy as np
import pytest
from PIL import Image
from test_sequences import make, make_video, own_folders  # noqa: F401 (a fixture)

from mqsmot.data.clips import Clips
from mqsmot.data.labels import BOX, write_mot
from mqsmot.data.scenes import generate_scene, write_sequence
from mqsmot.data.sequences import find_sequences
from mqsmot.data.splits import hold_out, read_split
from mqsmot.evaluation.scoring import score_files
from mqsmot.files import InputError
from mqsmot.presets import TOY
from mqsmot.tracking.footage import find_footage
from mqsmot.training.matching import findable

GAPPED = [1, 2, 3, 8, 9, 10]


def task(folder, pattern, numbers, labelled, images="img1", **files):
    "The picture named n is as bright as n. `labelled` maps a label's frame to that brightness, which is its `left`."
    for name in images, "gt":
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.new("L", (256, 64), number).save(folder / images / pattern.format(number))
    if labelled:
        (folder / "gt/gt.txt").write_text("".join(f"{n},1,{left},20,8,8,1,1,1\n" for n, left in labelled.items()))
    for name, text in files.items():
        (folder / {"names": "gt/labels.txt", "info": "seqinfo.ini"}[name]).write_text(text)
    return folder


def same(numbers):
    return {number: number for number in numbers}


@pytest.mark.parametrize(
    "pattern, numbers, labelled, files",
    [
        ("{:06}.png", range(3, 13), same(range(3, 9)), {}),
        ("{}.png", GAPPED, same(GAPPED[:4]), {}),
        ("{}.png", GAPPED, same(range(1, 11)), {}),
        ("{}.png", GAPPED, same(GAPPED), {"info": "[Sequence]\nseqLength=10"}),
        ("{:04}.png", range(6), same(range(6)), {}),
        ("{:04}.png", range(6), same(range(2, 5)), {"names": "person"}),
        ("{:04}.png", range(6), {n + 1: n for n in range(5)}, {}),
        ("{:06}.png", range(101, 107), {n: 100 + n for n in range(1, 7)}, {}),
        ("frame_{:06}.PNG", range(6), {n + 1: n for n in range(6)}, {}),
        ("frame_{:06}.PNG", range(2, 9), {n: n + 1 for n in range(3, 7)}, {}),
        ("frame_{:06}.PNG", range(0, 30, 5), {n + 1: 5 * n for n in range(6)}, {"names": "person"}),
        ("cam2_{:03}.png", GAPPED, same(GAPPED), {}),
        ("cam2_{:03}.png", range(3, 9), {3: 5, 4: 6}, {"info": "[Sequence]\nseqLength=6"}),
        ("20240301_1200{:02}.png", GAPPED, dict(enumerate(GAPPED, 1)), {}),
        ("cam_2024-03-01_12-00-{:02}.png", range(3, 9), {3: 5, 4: 6}, {}),
        ("2024-03-01_{:06}.png", GAPPED, same(GAPPED), {}),
        ("VID_20240301_120000_{:04}.png", range(3, 9), same(range(3, 9)), {}),
        ("{}.png", [1, 2, 3, 5, 6, 7, 8], {3: 3, 4: 5, 5: 6}, {"info": "[Sequence]\nseqLength=7"}),
    ],
)
def test_labels_meet_their_pictures(tmp_path, pattern, numbers, labelled, files):
    folder = task(tmp_path / "task", pattern, numbers, labelled, **files)
    expected = [left for left in labelled.values() if left in numbers]
    (whole,), (footage,) = find_sequences(folder), find_footage(folder)
    for sequence in whole, read_split(folder).train[0].sequences[0]:
        assert [sequence.read_frame(n).max() for n in sequence.truth["frame"]] == expected
        assert sequence.truth["left"].tolist() == expected

    found = [[n, 1, frame.image.max(), 20, 8, 8, 1, -1, -1] for n, frame in footage.numbered()]
    write_mot(np.array([row for row in found if row[2] in expected]), tmp_path / "result.txt")
    assert score_files(folder, tmp_path / "result.txt").at["COMBINED", "HOTA"] == 100


def test_a_gap_keeps_numbers_and_times(tmp_path, caplog):
    task(tmp_path, "{:06}.png", GAPPED, None)
    Image.new("L", (8, 8)).save(tmp_path / "img1/cover.png")
    (footage,) = find_footage(tmp_path)
    assert "cover.png is not named like" in caplog.text
    for paced, fps in (footage, 30), (footage.paced(fps=5), 5):
        assert [(n, frame.timestamp) for n, frame in paced.numbered()] == [(n, (n - 1) / fps) for n in GAPPED]
    assert [n for n, _ in find_footage(tmp_path, "train")[0].numbered()] == [1, 2, 3, 8]


@pytest.mark.parametrize(
    "pattern, numbers, labelled, cause",
    [
        ("cam_{}.png", range(3, 9), [3, 4], "seqLength=8 for the first, or seqLength=6"),
        ("{}.png", [1, 2, 3, 5, 6, 7, 8], range(1, 7), "frame 4 has labels but no image.*seqLength=7"),
        ("{}.png", range(5, 9), [2, 7], "line 1: frame 2 has no image; they start at 5"),
        ("{}.png", range(1, 9), [0, 1], "line 1: frame 0, but frames count from 1"),
    ],
)
def test_doubtful_numbers_are_refused(tmp_path, pattern, numbers, labelled, cause):
    with pytest.raises(InputError, match=cause):
        find_sequences(task(tmp_path, pattern, numbers, same(labelled)))


@pytest.mark.parametrize(
    "names",
    [
        [1700000000 + n / 8 for n in range(12)],
        [f"t_{round(n / 30, 3)}" for n in range(12)],
        [f"take1.{n}" for n in range(1, 13)],
        [f"{33 * n}ms" for n in range(12)],
    ],
    ids=lambda names: str(names[1]),
)
def test_times_in_names_give_the_order_only(tmp_path, names):
    for number, name in enumerate(names, 1):
        Image.new("L", (8, 8), number).save(tmp_path / f"{name}.png")
    assert {n: frame.image.max() for n, frame in find_footage(tmp_path)[0].numbered()} == same(range(1, 13))


def test_thinned_images_are_counted_if_seqinfo_counts_them(tmp_path, caplog):
    task(tmp_path, "{:06}.png", [1, 7, 13], None)
    assert list(find_sequences(tmp_path)[0].numbers) == [1, 7, 13] and "about 6 frames apart" in caplog.text
    (tmp_path / "seqinfo.ini").write_text("[Sequence]\nseqLength=3\nframeRate=5")
    assert [(n, frame.timestamp) for n, frame in find_footage(tmp_path)[0].numbered()] == [(1, 0), (2, 0.2), (3, 0.4)]


@pytest.mark.parametrize("numbers", [range(11, 41), [*range(1, 13), *range(14, 31)]], ids=["from 11", "a gap"])
def test_eval_knows_the_frames_that_a_stride_picks(tmp_path, numbers):
    folder = task(tmp_path / "task", "IMG_{}.png", numbers, same(numbers))
    picked = [n for n, _ in find_footage(folder)[0].paced(4).numbered()]
    write_mot(np.array([[n, 1, n, 20, 8, 8, 1, -1, -1] for n in picked]), tmp_path / "result.txt")
    with pytest.raises(InputError, match="--stride 4"):
        score_files(folder, tmp_path / "result.txt")
    scores = score_files(folder, tmp_path / "result.txt", frames="shared").loc["COMBINED"]
    assert scores[["CLR_TP", "CLR_FN"]].tolist() == [len(picked), 0]


@pytest.mark.parametrize("truth", ["task", "alone.txt"])
def test_false_boxes_count_after_a_couple_has_left(tmp_path, truth):
    couple = np.array([[n, id_, 150 + 10 * n, 12 * id_, 8, 8, 1, 1, 1] for n in range(1, 11) for id_ in (1, 2)])
    write_mot(couple, task(tmp_path / "task", "{}.png", range(1, 21), None) / "gt/gt.txt")
    write_mot(couple, tmp_path / "alone.txt")
    write_mot(np.array([*couple, *([n, 3, 9, 9, 8, 8, 1, 1, 1] for n in range(11, 21))]), tmp_path / "result.txt")
    assert score_files(tmp_path / truth, tmp_path / "result.txt").at["COMBINED", "CLR_FP"] == 10
    assert find_sequences(tmp_path / "task", labels_only=True)[0].size == (256, 64)


def test_a_close_up_is_not_taken_for_corners(tmp_path, scene):
    folder = write_sequence(scene, tmp_path / "desk")
    write_mot(np.array([[n, 1, 30 + n % 5, 20, 90, 155, 1, 1, 1] for n in range(1, 31)]), folder / "gt/gt.txt")
    assert read_split(folder).train[0].sequences[0].truth["height"].tolist() == [155] * 30


def test_holding_out_finds_people_who_leave_early(tmp_path):
    split = hold_out(read_split(task(tmp_path, "{}.png", range(1, 51), {n: 10 * n for n in range(1, 26)})))
    spans = [(each.first, each.length) for each in (*split.train[0].sequences, *split.validate)]
    assert split.apart and spans == [(1, 20), (26, 25), (21, 5)]


def test_a_result_that_counted_the_images_is_refused(tmp_path):
    folder = task(tmp_path / "task", "{}.png", GAPPED, same(GAPPED))
    write_mot(np.array([[n, 1, left, 20, 8, 8, 1, 1, 1] for n, left in enumerate(GAPPED, 1)]), tmp_path / "result.txt")
    with pytest.raises(InputError, match="there is no frame 4|fit frames 4 later"):
        score_files(folder, tmp_path / "result.txt")


@pytest.mark.parametrize("line, fps", [("frameRate=25", 25), ("fps = 30000/1001 ; NTSC", 30000 / 1001), ("", 5)])
def test_a_declared_rate_overrules_the_video(tmp_path, line, fps):
    make_video(make(tmp_path, images=None, info=line or "name=walk") / "clip.mp4")
    (footage,) = find_footage(tmp_path)
    assert footage.fps == fps
    assert [frame.timestamp for _, frame in footage.numbered()] == pytest.approx(np.arange(10) / fps)
    (tmp_path / "seqinfo.ini").write_text("[Sequence]\nseqLength=12")
    with pytest.raises(InputError, match="says 12 frames, but clip.mp4 has 10"):
        find_sequences(tmp_path)


def encode(path, images, skip=0, spoil=None, **options):
    "A video without its first `skip` packets, and with nonsense in packet `spoil`."
    with av.open(path, "w") as container:
        height, width, _ = images[0].shape
        stream = container.add_stream("libx264", rate=10, width=width, height=height, options=options)
        packets = [packet for image in images for packet in stream.encode(av.VideoFrame.from_ndarray(image))]
        packets += stream.encode()
        container.mux(packets[skip:])
    if spoil:
        with av.open(path) as container:
            packet = list(container.demux())[spoil]
        with path.open("r+b") as file:
            file.seek(packet.pos)
            file.write(b"\xff" * packet.size)


@pytest.mark.parametrize(
    "name, damage, shades",
    [
        ("cut.ts", {"skip": 3}, {n: n + 4 for n in range(1, 16)}),
        ("cut.mp4", {"spoil": 4}, {n: n - 1 for n in range(1, 21) if n != 5}),
    ],
)
def test_a_video_has_the_frames_that_decode(tmp_path, name, damage, shades):
    images = [np.full((16, 32, 3), 10 * n, np.uint8) for n in range(20)]
    encode(tmp_path / name, images, **damage, g="5", bf="0", sc_threshold="0", crf="5")
    (tmp_path / "cut.txt").write_text("".join(f"{n},1,9,2,4,8\n" for n in range(1, 16)))
    (sequence,), (footage,) = find_sequences(tmp_path), find_footage(tmp_path / name)
    assert {n: round(sequence.read_frame(n).mean() / 10) for n in sequence.numbers} == shades
    assert {n: round(frame.image.mean() / 10) for n, frame in footage.numbered()} == shades
    assert find_sequences(tmp_path, labels_only=True)[0].length == max(shades)


def test_a_label_file_has_the_halves_of_its_video(tmp_path):
    make_video(tmp_path / "walk.mp4")
    rows = np.array([[n, 1, 3 * n, 2, 4, 8, 1, 1, 1] for n in range(1, 9)])
    write_mot(rows, tmp_path / "walk.txt")
    write_mot(rows[6:] - [6, *[0] * 8], tmp_path / "result.txt")
    assert score_files(tmp_path / "walk.txt", tmp_path / "result.txt", "val").at["COMBINED", "HOTA"] == 100


def test_an_occluded_box_is_taught(tmp_path):
    folder = task(tmp_path, "frame_{:06}.PNG", range(2), {1: 9})
    (folder / "gt/gt.txt").write_text("".join(f"{n},1,9,9,20,20,1,1,1.0\n{n},2,50,9,20,20,1,1,0.0\n" for n in (1, 2)))
    config = TOY.set({"clips.style": "whole"})
    (sample,) = Clips(read_split(folder).train, config)[0, 0]
    assert findable(sample.targets, config).tolist() == [True, True]


@pytest.fixture(scope="module")
def scene():
    return generate_scene(4, people=3, frames=30)


@pytest.mark.parametrize("people", [1, 3])
@pytest.mark.parametrize("labelled", [range(1, 31, 5), range(1, 13), [2, 3, 4, 20, 21], [7]], ids=str)
def test_only_labelled_frames_teach(tmp_path, scene, labelled, people):
    folder = write_sequence(scene, tmp_path / "walk")
    rows = [[n, id_, 30 * id_ + n, 40, 15, 40, 1, 1, 1] for n in labelled for id_ in range(1, people + 1)]
    write_mot(np.array(rows), folder / "gt/gt.txt")
    clips = Clips(read_split(folder).train, TOY.set({"training.recipe": "last_frame", "clips.frames": 2}))
    pairs = [[(int(each.name.split()[-1]), each.dt) for each in clips[step, 0]] for step in range(40)]
    seen = {number for pair in pairs for number, _ in pair}
    assert seen <= set(labelled) and len(seen) > len(labelled) / 2
    assert all(dt == max(abs(a - b), 1) for (a, _), (b, dt) in pairs)


def test_an_empty_label_file_teaches_nothing(tmp_path, scene, caplog):
    write_sequence(scene, tmp_path / "walk")
    labels = write_sequence(scene.part(1, 20), tmp_path / "blank") / "gt/gt.txt"
    for text, taught in ("", {"walk"}), ("1,1,0,0,1,1,0,1,1", {"walk", "blank"}):
        labels.write_text(text)
        clips = Clips(read_split(tmp_path).train, TOY)
        assert {clips[step, 0][0].name.split(",")[0] for step in range(0, 120, 6)} == taught
    assert "blank: frames 1 to 20 seem not to be labelled" in caplog.text


def test_frames_that_everyone_has_left_teach(tmp_path):
    folder = task(tmp_path, "{}.png", range(1, 11), {1: 200, 2: 225, 3: 250})
    assert list(find_sequences(folder)[0].taught) == list(range(1, 11))


@pytest.mark.parametrize("copy", ["trimmed", "relabelled", "a smaller video"])
def test_a_copy_of_training_frames_is_no_validation(tmp_path, scene, copy):
    train, piece = write_sequence(scene, tmp_path / "train/a"), scene.part(8, 14)
    if copy == "a smaller video":
        (tmp_path / "val").mkdir()
        encode(tmp_path / "val/b.mp4", [np.array(Image.fromarray(image).reduce(2)) for image, _ in piece.frames()])
        write_mot(piece.truth.assign(**piece.truth[BOX] / 2), tmp_path / "val/b.txt")
    else:
        folder = write_sequence(piece, tmp_path / "val/b")
        write_mot(piece.truth.assign(left=piece.truth["left"] + (copy == "relabelled")), folder / "gt/gt.txt")
    if copy == "a smaller video":
        assert list(read_split(tmp_path).train[0].sequences[0].taught) == [*range(1, 8), *range(15, 31)]
        train = write_sequence(piece, tmp_path / "only-the-copy")
    with pytest.raises(InputError, match="used for validation too, as (its|their) copy"):
        read_split(train, validate=tmp_path / "val")
    shutil.rmtree(train)
    write_sequence(scene.part(15, 30), train)
    assert len(read_split(train, validate=tmp_path / "val").train[0].sequences[0].taught) == 16


def test_others_on_the_same_path_before_a_fixed_camera_are_no_copy(tmp_path):
    for name, speed, shade in ("train/monday", 2, 90), ("val/tuesday", 3, 200):
        folder = task(tmp_path / name, "{}.png", [], {n: speed * n for n in range(1, 13)})
        for n in range(1, 13):
            picture = Image.new("L", (256, 64), 30)
            picture.paste(shade, (speed * n, 20, speed * n + 8, 28))
            picture.save(folder / f"img1/{n}.png")
    assert list(read_split(tmp_path).train[0].sequences[0].taught) == list(range(1, 13))


def test_holding_out_spares_the_end_of_what_is_labelled(tmp_path, scene):
    folder = write_sequence(generate_scene(4, people=3, frames=40), tmp_path / "walk")
    rows = np.array([[n, 1, 30 + n, 40, 15, 40, 1, 1, 1] for n in range(1, 31)])
    write_mot(rows, folder / "gt/gt.txt")
    split = hold_out(read_split(folder))
    assert split.apart and (split.train[0].sequences[0].length, split.validate[0].first) == (24, 25)
    rows[-3:, [1, 7]] = 2  # a class that only the end has
    write_mot(rows, folder / "gt/gt.txt")
    split = hold_out(read_split(folder))
    assert not split.apart and split.train[0].sequences[0].length == 40
