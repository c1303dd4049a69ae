"""Adds the identity head and the tracking settings to the weights of stage 1.

python results/lite/stage_2.py WEIGHTS OUT      writes OUT/lite.safetensors and OUT/stage-2/run.json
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

CHOSEN = {"detect": 0.55, "keep": 0.45, "revive": 0.55, "patience": 0, "detection_nms": 0.4, "track_nms": 0.65}
CHOSEN |= {"remember": 150, "follow_camera": True, "end_at_cuts": True, "limit_area": True}
CHOSEN |= {"queries": 100}
SHORTCUTS = {"tracking.reuse": 0.09, "tracking.int8": True}  # the head learns without them
VIDEOS = "MOT17/train", "MOT17-6fps/train"  # their first halves


def main(weights: Path, out: Path) -> None:
    started, data = time.process_time(), Path(os.environ["MQSMOT_DATA"])
    changes = {"model.identity_head": True} | {f"tracking.{name}": value for name, value in CHOSEN.items()}
    torch.manual_seed(0)
    network = Network(read_weights(weights)[1].set(changes))
    start = inherit(network, weights)
    sources = [source for path in VIDEOS for source in read_split(data / path, "train").train]
    reels = [
        reel for source in sources for video in source.sequences for reel in record(network, video, FeatureCache())
    ]
    assert network.identities is not None
    rounds = teach(network.identities, reels, network.config.tracking.remember / network.config.tracking.frame_rate)

    (out / "stage-2").mkdir(parents=True, exist_ok=True)
    network.config = network.config.set(SHORTCUTS)
    save_network(network, out / "lite.safetensors", torch.float16)
    facts = {"changes": changes | SHORTCUTS, "data": data_fingerprint(sources), "start": start, "rounds": rounds}
    facts |= {"hardware": describe_hardware(network.device), "processor_seconds": round(time.process_time() - started)}
    (out / "stage-2" / "run.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
