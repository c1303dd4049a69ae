import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_root():
    if not os.environ.get("MQSMOT_DATA"):
        pytest.skip("needs $MQSMOT_DATA")
    return Path(os.environ["MQSMOT_DATA"])


@pytest.fixture
def fp32(monkeypatch):
    monkeypatch.setenv("MQSMOT_PRECISION", "fp32")


@pytest.fixture(scope="session")
def sources():
    "Generated scenes to train on."
    from mqsmot.data.scenes import generate_scene
    from mqsmot.data.splits import Source

    return [Source([generate_scene(seed, people=5) for seed in range(40)], weight=1)]


@pytest.fixture(scope="session")
def toy_weights(sources, tmp_path_factory):
    "The folder of a `toy` model trained from scratch."
    from mqsmot.backends.threads import at_most_threads
    from mqsmot.presets import TOY
    from mqsmot.training.loop import train

    folder = tmp_path_factory.mktemp("toy")
    with at_most_threads(1):  # so that the weights do not depend on the number of cores
        train(TOY, sources, folder)
    return folder


@pytest.fixture(scope="session")
def scene_folder(tmp_path_factory):
    "Three generated scenes in MOTChallenge layout."
    from mqsmot.data.scenes import generate_scene, write_sequence

    folder = tmp_path_factory.mktemp("scenes")
    for seed in range(3):
        write_sequence(generate_scene(500 + seed, frames=30), folder / f"scene {seed}")
    return folder
