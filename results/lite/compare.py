"""Scores the shipped tracker, each of its additions left out, and box matchers on its own detections.

python results/lite/compare.py WEIGHTS OUT.csv      needs the `peers` extra, and 9 GB for the feature cache
"""

import os
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from supervision import Detections
from trackers import BoTSORTTracker, ByteTrackTracker, OCSORTTracker

from mqsmot import Tracker
from mqsmot.data.sequences import MotSequence, find_sequences
from mqsmot.evaluation.metrics import COMBINED, HEADLINE, score
from mqsmot.evaluation.validation import run_through, to_table
from mqsmot.tracking.feature_cache import FeatureCache
from mqsmot.tracking.tracker import Tracks

DATA, CACHE = Path(os.environ["MQSMOT_DATA"]), FeatureCache()
MOT15 = {sequence.name: sequence for sequence in find_sequences(DATA / "MOT15/train")}
SETS = {
    "validation": [MOT15["PETS09-S2L1"], MOT15["ETH-Sunnyday"]]
    + [sequence.half("val") for sequence in find_sequences(DATA / "MOT17-6fps/train")],
    "MOT17-4": [sequence.half("val") for sequence in find_sequences(DATA / "MOT17/train")],
    "TUD-Campus": [MOT15["TUD-Campus"]],
}
ROWS = {
    "as shipped": {},
    "without the identity head": {"remember": 0, "patience": 30},  # inactive track queries wait instead
    "without following the camera": {"follow_camera": False},
}
# The first value of each setting is where the search starts.
SEARCH = {"start": [0.55, 0.5, 0.6], "wait": [30, 150], "confirm": [1, 2], "floor": [0.4, 0.3], "overlap": [0.1, 0.2]}


class Found(NamedTuple):
    "A frame's detections, in the pixels of its small picture, on which BoT-SORT measures the camera's motion."

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]
    picture: NDArray[np.uint8]
    scale: NDArray[np.float32]


@cache
def detections(weights: Path, sequence: MotSequence) -> list[Found]:
    "What the object queries find when there are no track queries."
    tracker, found = Tracker.from_pretrained(weights, detect=0.3, detection_nms=0.6, remember=0), []
    for features, size, _ in CACHE.encoded(tracker, sequence):
        tracker.reset()
        tracks = tracker.step(features, size)
        assert features.picture is not None
        picture = np.ascontiguousarray(features.picture[0].permute(1, 2, 0).cpu().numpy()[..., ::-1])
        scale = np.tile(np.divide(picture.shape[1::-1], size[::-1], dtype=np.float32), 2)
        found.append(Found(tracks.boxes * scale, tracks.scores, picture, scale))
    return found


def matcher(name: str, fps: float, start: float, wait: int, confirm: int, floor: float, overlap: float) -> Any:
    shared = {"frame_rate": fps, "lost_track_buffer": wait, "minimum_consecutive_frames": confirm}
    if name == "OC-SORT":  # it has no second round for weak boxes, so no use for `floor`
        return OCSORTTracker(high_conf_det_threshold=start, minimum_iou_threshold=overlap, **shared)
    shared |= {"track_activation_threshold": start, "high_conf_det_threshold": max(start - 0.1, floor)}
    if name == "ByteTrack":
        return ByteTrackTracker(minimum_iou_threshold=overlap, **shared)
    return BoTSORTTracker(minimum_iou_threshold_first_assoc=overlap, cmc_downscale=1, **shared)


def matched(weights: Path, name: str, settings: dict[str, Any], sequence: MotSequence) -> Iterator[Tracks]:
    peer = matcher(name, sequence.fps, **settings)
    for boxes, scores, picture, scale in detections(weights, sequence):
        strong = scores > settings["floor"]
        out = peer.update(Detections(boxes[strong], confidence=scores[strong]), picture if name == "BoT-SORT" else None)
        ids = np.asarray(out.tracker_id if len(out) else [], int) + 1
        kept = ids > 0
        yield Tracks(ids[kept], out.xyxy[kept] / scale, np.ones(kept.sum(), np.float32), np.ones(kept.sum(), int))


def scores_of(track: Any, sequences: list[MotSequence]) -> pd.DataFrame:
    return score(sequences, {sequence.name: to_table(track(sequence)) for sequence in sequences})[HEADLINE]


def tuned(weights: Path, name: str) -> dict[str, Any]:
    "The matcher's settings after one pass through `SEARCH`, by the mean HOTA of the validation scenes."

    @cache
    def hota(*values: Any) -> float:
        track = partial(matched, weights, name, dict(zip(SEARCH, values, strict=True)))
        return float(scores_of(track, SETS["validation"])["HOTA"].drop(COMBINED).mean())

    best = {setting: values[0] for setting, values in SEARCH.items()}
    for setting, values in SEARCH.items():
        best = max((best | {setting: value} for value in values), key=lambda tried: hota(*tried.values()))
    return best


def contenders(weights: Path) -> Iterator[tuple[str, dict[str, Any], Any]]:
    for row, settings in ROWS.items():
        yield row, settings, partial(run_through, Tracker.from_pretrained(weights, **settings), cache=CACHE)
    for name in "OC-SORT", "ByteTrack", "BoT-SORT":
        settings = tuned(weights, name)
        yield f"own detections + {name}", settings, partial(matched, weights, name, settings)


def main(weights: Path, out: Path) -> None:
    tables = {}
    for row, settings, track in contenders(weights):
        for name, sequences in SETS.items():
            tables[row, name] = scores_of(track, sequences).assign(
                settings=" ".join(f"{k}={v}" for k, v in settings.items())
            )
            pd.concat(tables, names=["tracker", "set"]).round(2).to_csv(out)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
