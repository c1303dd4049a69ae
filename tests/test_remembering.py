"""The camera's moves, cuts and the identity head, in a whole tracker."""

import numpy as np
import pytest
import torch

from mqsmot import Tracker
from mqsmot.config import MotionConfig
from mqsmot.data.scenes import generate_scene
from mqsmot.evaluation.validation import run_through
from mqsmot.files import InputError
from mqsmot.model.checkpoints import read_weights, save_network
from mqsmot.model.network import Network
from mqsmot.model.variants.camera import Backdrop, camera_move
from mqsmot.model.variants.identities import IdentityHead
from mqsmot.motion.models import MOTION_MODELS
from mqsmot.tracking.export import export, track_with_onnx
from mqsmot.tracking.feature_cache import FeatureCache
from mqsmot.tracking.tracker import as_tensor
from mqsmot.training.identities import record, teach
from mqsmot.training.start import inherit

VARIANTS = {"follow_camera": True, "end_at_cuts": True, "remember": 50, "patience": 0}


def pictures(seed, **options):
    return [frame.image for frame in generate_scene(seed, **options).frames()]


@pytest.fixture(scope="module")
def taught(toy_weights, tmp_path_factory):
    "The toy weights with an identity head that has learned from three scenes."
    folder, settings = tmp_path_factory.mktemp("taught"), {f"tracking.{key}": value for key, value in VARIANTS.items()}
    torch.manual_seed(0)
    network = Network(read_weights(toy_weights)[1].set({"model.identity_head": True, **settings}))
    inherit(network, toy_weights)
    scenes = [generate_scene(seed, people=6, frames=50) for seed in range(3)]
    reels = [reel for scene in scenes for reel in record(network, scene, FeatureCache(folder / "cache"))]
    teach(network.identities, reels, wait=5, rounds=2, steps=300)
    save_network(network, folder / "weights.safetensors")
    return folder


def test_people_get_their_ids_back_after_a_second_of_hiding(taught):
    def kept(**settings):
        count = 0
        for seed in range(20, 26):
            tracker = Tracker.from_pretrained(taught, end_at_cuts=False, **settings)
            frames = pictures(seed, frames=22)
            before = [tracker.update(frame) for frame in frames[:10]][-1]
            blank = [tracker.update(0 * frame + 128) for frame in frames[10:20]]
            assert not blank[-1]
            lost = set(before.ids).difference(*(tracks.ids for tracks in blank[3:]))  # a toy track can linger
            count += len(lost & set(tracker.update(frames[20]).ids))
        return count

    assert kept() >= 10 and kept(remember=0) == kept(remember=5) == 0


def test_an_untrained_head_changes_no_id(taught):
    def ids(tracker):
        return [tracker.update(frame).ids.tolist() for frame in pictures(77, people=6)]

    tracker = Tracker.from_pretrained(taught)
    tracker.network.identities = IdentityHead()
    assert ids(tracker) == ids(Tracker.from_pretrained(taught, remember=0))


@pytest.mark.parametrize("patience", [0, 10])
def test_ids_are_unique_and_count_up_without_holes(taught, patience):
    tracker, known = Tracker.from_pretrained(taught, patience=patience), set()
    for frame in pictures(31, people=10, frames=60):
        known |= set(tracker.update(frame).ids.tolist())
        assert len(tracker.state.ids.unique()) == len(tracker.state) and known == set(range(1, len(known) + 1))


def test_a_cut_ends_tracks_and_memories(taught):
    def ids_on_both_sides(**settings):
        tracker = Tracker.from_pretrained(taught, **settings)
        first, second = (
            {id for frame in pictures(seed, frames=6, people=8) for id in tracker.update(frame).ids} for seed in (1, 2)
        )
        return first & second

    assert not ids_on_both_sides() and ids_on_both_sides(end_at_cuts=False)


@pytest.mark.parametrize("kind", ["a blank wall", "darkness with noise", "a crowd", "a flash"])
def test_what_is_no_cut(kind):
    rng, (first, second) = np.random.default_rng(0), pictures(4, people=14, frames=4)[::3]
    if kind == "a blank wall":
        first, second = np.full((2, 128, 160, 3), 200, np.uint8)
        first[30:70, 20:34] = first[80:120, 100:114] = second[30:70, 40:54] = second[80:120, 70:84] = 30
    elif kind == "darkness with noise":
        first, second = rng.integers(0, 12, (2, 128, 160, 3), np.uint8)
    elif kind == "a flash":
        second = (2.0 * first).clip(0, 255).astype(np.uint8)
    assert not camera_move(Backdrop.of(as_tensor(first)), Backdrop.of(as_tensor(second)))[1]


def test_tracks_survive_a_shaking_camera(toy_weights):
    def ids_used(**settings):
        tracker = Tracker.from_pretrained(toy_weights, patience=0, **settings)
        frames = pictures(5, people=6, frames=20, size=(190, 128))
        return max(
            tracker.update(frame[:, 30 * (n % 2) :][:, :160]).ids.max(initial=0) for n, frame in enumerate(frames)
        )

    assert ids_used(follow_camera=True) < 0.6 * ids_used()


@pytest.mark.parametrize("name", MOTION_MODELS)
def test_motion_models_move_with_the_picture(name):
    model, boxes = MOTION_MODELS[name](MotionConfig(width=32)), torch.tensor([[0.3, 0.4, 0.1, 0.2]])
    state = model.shift(model.start(boxes, torch.ones(1)), torch.tensor([0.1, -0.2]))
    assert torch.allclose(model.forecast(model.elapse(state, 1)).boxes, torch.tensor([[0.4, 0.2, 0.1, 0.2]]))


def test_the_cache_changes_nothing(taught, tmp_path):
    tracker, scene = Tracker.from_pretrained(taught), generate_scene(31, people=8, frames=20)
    caches = None, FeatureCache(tmp_path), FeatureCache(tmp_path)
    plain, written, read = ([each.ids.tolist() for each in run_through(tracker, scene, cache)] for cache in caches)
    assert plain == written == read


@pytest.mark.usefixtures("fp32")
def test_onnx_remembers_too(taught, tmp_path):
    tracker, scene = Tracker.from_pretrained(taught), pictures(21, frames=24)
    blank = 0 * scene[0] + 128
    frames = [blank, blank, *scene[:10], *scene[16:], *pictures(2, frames=3), blank]
    path = export(tracker.network, tmp_path / "toy.onnx", (128, 160))
    assert [ids.tolist() for ids, *_ in track_with_onnx(path, frames)] == [
        tracker.update(f).ids.tolist() for f in frames
    ]


def test_remembering_needs_the_head(toy_weights):
    with pytest.raises(InputError, match="identity_head"):
        Tracker.from_pretrained(toy_weights, remember=10)


def test_a_logo_does_not_hide_a_cut():
    first, second = pictures(1, frames=1) + pictures(2, frames=1)
    first[20:32, 110:140] = second[20:32, 110:140] = 255 * np.random.default_rng(0).integers(0, 2, (12, 30, 1))
    assert camera_move(Backdrop.of(as_tensor(first)), Backdrop.of(as_tensor(second)))[1]
