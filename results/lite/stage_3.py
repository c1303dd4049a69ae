"""Teaches the identity head on the runs of stage 1, and adds it and the tracking settings to the weights of stage 2.

python results/lite/stage_3.py STAGE_1 STAGE_2 OUT      writes OUT/lite.safetensors and OUT/stage-3/run.json
"""

import json
import os
import sys
import time
from pathlib import Path

import torch

from mqsmot.data.splits import read_split
from mqsmot.model.checkpoints import read_weights, save_network
from mqsmot.model.network import Network
from mqsmot.tracking.feature_cache import FeatureCache
from mqsmot.training.identities import record, teach
from mqsmot.training.run_folder import describe_hardware
from mqsmot.training.start import data_fingerprint, inherit

TAUGHT = {"detect": 0.55, "keep": 0.45, "revive": 0.55, "patience": 0, "detection_nms": 0.4, "track_nms": 0.65}
TAUGHT |= {"remember": 150, "follow_camera": True, "end_at_cuts": True, "limit_area": True, "queries": 100}
SHORTCUTS = {"tracking.reuse": 0.09, "tracking.int8": True}  # the head learns without them
THRESHOLDS = {"tracking.detect": 0.6, "tracking.keep": 0.55}  # those that suit stage 2
VIDEOS = "MOT17/train", "MOT17-6fps/train"  # their first halves


def assemble(network: Network, stage_2: Path, path: Path) -> None:
    "Save the head of `network` with all else from `stage_2`."
    inherit(network, stage_2)
    network.config = network.config.set(SHORTCUTS | THRESHOLDS)
    save_network(network, path, torch.float16)


def main(stage_1: Path, stage_2: Path, out: Path) -> None:
    started, data = time.process_time(), Path(os.environ["MQSMOT_DATA"])
    changes = {"model.identity_head": True} | {f"tracking.{name}": value for name, value in TAUGHT.items()}
    torch.manual_seed(0)
    network = Network(read_weights(stage_1)[1].set(changes))
    start = inherit(network, stage_1)
    sources = [source for path in VIDEOS for source in read_split(data / path, "train").train]
    reels = [
        reel for source in sources for video in source.sequences for reel in record(network, video, FeatureCache())
    ]
    assert network.identities is not None
    rounds = teach(network.identities, reels, network.config.tracking.remember / network.config.tracking.frame_rate)

    (out / "stage-3").mkdir(parents=True, exist_ok=True)
    assemble(network, stage_2, out / "lite.safetensors")
    facts = {"changes": changes | SHORTCUTS, "data": data_fingerprint(sources), "start": start, "rounds": rounds}
    facts |= {"hardware": describe_hardware(network.device), "processor_seconds": round(time.process_time() - started)}
    (out / "stage-3" / "run.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
