"""Label files as people and their tools write them, and what the columns mean under each protocol."""

import numpy as np
import pandas as pd
import pytest

from mqsmot.data import labels
from mqsmot.data.labels import COLUMNS, choose_protocol, format_mot, mark, mot_rows, read_mot, read_names, write_mot
from mqsmot.files import InputError

CLEAN = "1,1,-10.5,20,30,80,1,1,0.25\n1,2,1338,20,30,80,0,7,1\n2,1,12,20,30,80,1,1,0.5\n"
ROWS = [[1, 1, -10.5, 20, 30, 80, 1, 1, 0.25], [1, 2, 1338, 20, 30, 80, 0, 7, 1], [2, 1, 12, 20, 30, 80, 1, 1, 0.5]]
HEADER = "frame,id,bb_left,bb_top,bb_width,bb_height,conf,class,visibility\n"


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "gt.txt"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_mot(path, **options)

    return read


SPELLINGS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": "\ufeff" + CLEAN,
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n  \n,,,,,,,,\n"),
    "no last newline": CLEAN.strip(),
    "header": HEADER + CLEAN,
    "title and header": "Labels of 2 March, take 3\n\n# " + HEADER + CLEAN,
    "comma and space": CLEAN.replace(",", ", "),
    "padded commas": CLEAN.replace(",", " , "),
    "spaces": (HEADER + CLEAN).replace(",", " "),
    "aligned": "  " + CLEAN.replace(",", "   ").replace("\n", " \n  "),
    "tabs": CLEAN.replace(",", "\t"),
    "blank tabbed lines": CLEAN.replace(",", "\t").replace("\n", "\n\n \n"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "ten columns": CLEAN.replace("\n", ",-1\n"),
    "unsorted": "\n".join(reversed(CLEAN.split())),
    "quoted": "".join(",".join(f'"{value}"' for value in row) + "\n" for row in ROWS),
    "floats": "".join(",".join(f"{value:.2f}" for value in row) + "\n" for row in ROWS),
    "savetxt": "".join(" ".join(f"{value:.18e}" for value in row) + "\n" for row in ROWS),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_read_alike(read, spelling):
    table = read(SPELLINGS[spelling])
    assert list(table) == COLUMNS and table.to_numpy().tolist() == ROWS
    assert (table.dtypes[["frame", "id", "class"]] == np.int64).all()


@pytest.mark.parametrize(
    "tail, expected",
    [
        ("", [1, -1, -1]),
        (",0.5", [0.5, -1, -1]),
        (",1,3", [1, 3, -1]),
        (",1,-1,-1,-1", [1, -1, -1]),
        (",1,-4.1554,0.35,0", [1, -1, -1]),
        (",1,4.1554", [1, -1, -1]),
    ],
)
def test_optional_columns(read, tail, expected):
    assert read(f"1,0,10,20,30,80{tail}\n").to_numpy().tolist() == [[1, 0, 10, 20, 30, 80, *expected]]


def test_huge_ids_stay_apart(read):
    assert read(f"1,{2**60}.0,0,0,1,1\n1,{2**60 + 1},0,0,1,1\n")["id"].tolist() == [2**60, 2**60 + 1]
    first, second, again = read(f"1,{10**30},0,0,1,1\n1,{10**30 + 1},0,0,1,1\n2,{10**30},0,0,1,1\n")["id"]
    assert first == again != second


@pytest.mark.parametrize("text", ["", "\n \n", "\ufeff", HEADER])
def test_empty_files(read, text):
    table = read(text)
    assert table.empty and list(table) == COLUMNS


@pytest.mark.parametrize(
    "row, cause",
    [
        ("0,5,1,1,1,1,1,1,1", "frames count from 1"),
        ("11,5,1,1,1,1,1,1,1", "frame 11 is past the last frame, 10"),
        ("1.5,5,1,1,1,1,1,1,1", "frame is 1.5, not a whole number"),
        ("1e30,5,1,1,1,1,1,1,1", "out of range"),
        ("1,2.0,1,1,1,1,1,1,1", "id 2 appears twice in frame 1"),
        ("1,5.5,1,1,1,1,1,1,1", "id is 5.5"),
        ("1,Ann,1,1,1,1,1,1,1", "id is 'Ann'"),
        ("1,5,NaN,1,1,1,1,1,1", "left is 'NaN'"),
        ("1,5,1,inf,1,1,1,1,1", "top is 'inf'"),
        ("1,5,1,1,-3,1,1,1,1", "negative size -3 x 1"),
        ("1,5,1,1,1,1,1,1.5,1", "class is 1.5"),
        ("1,5,1,,1,1,1,1,1", "top is missing"),
        ("1,5,1,1", "width is missing"),
        ("1,5,1,1,1,1,1,1,1,1,1", "saw 11"),
    ],
)
def test_mistakes_name_file_line_and_cause(read, row, cause):
    with pytest.raises(InputError) as caught:
        read(f"{HEADER}{CLEAN}\n{row}\n", length=10)
    message = str(caught.value)
    assert "gt.txt" in message and "line 6" in message and cause in message and "\n" not in message


@pytest.mark.parametrize(
    "text, cause",
    [
        ("1,5,nan,nan,nan,nan,1,1,1\n" + CLEAN, "line 1: left is 'nan'"),
        ("x,5,1,1,1,1,1,1,1\n" + CLEAN, "line 1: frame is 'x'"),
        ("1,5\n" + CLEAN, "Expected 2 fields in line 2, saw 9"),
        ("1,5,1,1,1\n", "line 1: 5 columns"),
        ("frame,id,x1,y1,x2,y2\n1,1,1,1,2,2\n", "line 1: column 5 is 'x2'"),
        ("id,frame,x,y,w,h\n1,1,1,1,2,2\n", "line 1: column 1 is 'id'"),
        ("1;1;1,338;20;30;80\n", "left is '1,338'"),
        ("1,1,10,5,20,5,30,5,80,5,1\n", "11 columns"),
        ("Traceback (most recent call last):\n", "line 1: expected frame"),
        ("RuntimeError: cannot read frame\n", "line 1: expected frame"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_doubtful_files_are_refused(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_missing_and_oversized_files(read, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="absent.txt: No such file"):
        read_mot(tmp_path / "absent.txt")
    monkeypatch.setattr(labels, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="larger than the limit"):
        read(CLEAN)


def test_detections_may_share_an_id(read):
    assert len(read("1,-1,0,0,5,5,0.9\n1,-1,9,9,5,5,0.8\n", detections=True)) == 2


@pytest.mark.parametrize("seed", range(5))
def test_round_trip(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frames = []
    for frame in range(1, 20):
        count = rng.integers(5)
        corner = rng.uniform(-100, 4000, (count, 2))
        boxes = np.hstack([corner, corner + rng.uniform(1, 500, (count, 2))])
        ids = np.sort(rng.choice(10**12, count))
        frames.append(mot_rows(frame, ids, boxes, rng.random(count), rng.integers(3, size=count)))
    rows, path = np.vstack(frames), tmp_path / "tracks.txt"
    write_mot(rows, path)
    assert path.read_text() == "".join(map(format_mot, frames)) == format_mot(read_mot(path))
    np.testing.assert_allclose(read_mot(path), rows, rtol=0, atol=0.005)


def labelled(*pairs):
    return pd.DataFrame(pairs, columns=["score", "class"]).assign(visibility=-1.0)


@pytest.mark.parametrize(
    "pairs, name, expected",
    [
        ([(1, -1), (0, -1)], "TUD", "mot15"),
        ([(1, -1), (0, -1)], "own", "plain"),
        ([(1, 1), (0, 7)], "renamed", "mot17"),
        ([(1, 1), (0, 7)], "MOT20-05", "mot20"),
        ([(1, 1), (1, 2)], "MOT17-02", "plain"),
        ([(1, 1), (1, 2), (0, 2)], "own", "plain"),
        ([(1, 1), (0, 40)], "own", "plain"),
        ([(1, 0)], "own", "plain"),
    ],
)
def test_protocol_follows_the_evidence(pairs, name, expected):
    assert choose_protocol(labelled(*pairs), name) == expected


@pytest.mark.parametrize(
    "protocol, ignored",
    [("mot17", [1, 2, 7, 8, 12, 13]), ("mot20", [1, 2, 6, 7, 8, 12, 13]), ("plain", list(range(1, 14)))],
)
def test_what_training_ignores(protocol, ignored):
    truth = mark(labelled((1, 1), *((0, number) for number in range(1, 14))), protocol)
    assert truth["class"][truth["ignored"]].tolist() == ignored
    assert truth["counted"].tolist() == [True] + [False] * 13 and (truth["visibility"] == 1).all()


def test_mot15_has_no_classes_and_a_typo_is_no_protocol():
    assert mark(labelled((1, 7)), "mot15")[["class", "counted"]].to_numpy().tolist() == [[1, True]]
    with pytest.raises(InputError, match="choose one of"):
        mark(labelled((1, 1)), "mot18")


@pytest.mark.parametrize(
    "text, from_0, first",
    [
        ("person\ntraffic light", False, 1),
        ('\ufeff# classes\r\n person \r\n\r\n"traffic light";\r\n', True, 0),
        ("0: person\n1: traffic light\n", False, 0),
        ("1,person\n2,traffic light\n", True, 1),
    ],
)
def test_class_names(tmp_path, text, from_0, first):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert read_names(tmp_path / "labels.txt", from_0) == {first: "person", first + 1: "traffic light"}
