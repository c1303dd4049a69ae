import errno
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from mqsmot.backends.precision import has_fast_bf16, has_fast_int8
from mqsmot.data.scenes import generate_scene
from mqsmot.evaluation import tuning
from mqsmot.evaluation.metrics import COMBINED
from mqsmot.evaluation.tuning import Ranges, search, tune
from mqsmot.evaluation.validation import evaluate
from mqsmot.files import InputError
from mqsmot.model.checkpoints import SHIPPED_WEIGHTS, read_tensors, save_network
from mqsmot.model.geometry import ClassHead
from mqsmot.model.network import Network
from mqsmot.presets import TOY
from mqsmot.tracking.feature_cache import FeatureCache, encoder_digest
from mqsmot.tracking.tracker import Tracker

SCENE = generate_scene(0, frames=5)
TWO_FRAMES = {
    "model.previous_frame": True,
    "model.base": "dab",
    "model.dense_proposals": False,
    "training.recipe": "last_frame",
}


def network(changes=None, seed=0):
    "Untrained, but with scores that lie among the thresholds."
    torch.manual_seed(seed)
    built = Network(TOY.set({"tracking.detect": 0.2, **(changes or {})}))
    for module in built.modules():
        if isinstance(module, ClassHead):
            torch.nn.init.zeros_(module.bias)
    return built


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def encodes():
    with patch.object(Tracker, "encode", autospec=True, side_effect=Tracker.encode) as spy:
        yield spy


@pytest.fixture
def weights(tmp_path):
    "Weights whose settings find nothing."
    path = tmp_path / "weights.safetensors"
    save_network(network({"tracking.detect": 0.95, "tracking.patience": 30}), path, torch.float16)
    return path


def entries(cache):
    return sorted(cache.folder.glob("*.features"))


def rows(results):
    return [(each.ids.tolist(), each.boxes.tolist(), each.scores.tolist()) for each in results]


def plain(tracker, sequence=SCENE):
    tracker.reset()
    found = rows(tracker.update(*frame) for frame in sequence.frames())
    assert all(ids for ids, _, _ in found)
    return found


def cached(tracker, cache, sequence=SCENE):
    tracker.reset()
    return rows(tracker.step(*frame) for frame in cache.encoded(tracker, sequence))


@pytest.mark.parametrize("changes", [{}, TWO_FRAMES, {"tracking.reuse": 0.25}])
def test_cached_tracks_are_identical_whatever_is_missing(changes, encodes):
    tracker, cache = Tracker(network(changes)), FeatureCache()
    expected = plain(tracker)
    encodes.reset_mock()
    assert cached(tracker, cache) == cached(tracker, FeatureCache()) == expected
    assert encodes.call_count == len(entries(cache)) == SCENE.length
    for entry in entries(cache):
        entry.write_bytes(entry.read_bytes()[:-10])
        assert cached(tracker, cache) == expected
    tail = SCENE.part(3, 5)  # its first frame has no frame before it
    assert cached(tracker, cache, tail) == plain(tracker, tail)


def test_the_key_holds_what_encoding_depends_on(monkeypatch):
    def key(*arguments):
        return encoder_digest(Tracker(network(*arguments)))

    usual = key()
    assert key({"tracking.keep": 0.1, "tracking.motion": "none"}) == usual
    assert usual not in (key({}, 1), key({"tracking.image_size": (64, 96)}), key({"tracking.size_multiple": 64}))
    assert (key({"tracking.int8": True}) != usual) == has_fast_int8()
    monkeypatch.setenv("MQSMOT_PRECISION", "fp32")
    assert (key() != usual) == (has_fast_bf16(torch.device("cpu")) or has_fast_int8())


def test_other_frames_under_the_same_name_are_not_confused():
    tracker, cache = Tracker(network()), FeatureCache()
    other = replace(SCENE, read_frame=lambda number: SCENE.read_frame(number) // (2 if number == 2 else 1))
    assert cached(tracker, cache) != cached(tracker, cache, other) == plain(tracker, other)


def test_a_small_cache_keeps_what_fits_and_evicts_older_work(encodes):
    old, new, whole = Tracker(network()), Tracker(network(seed=1)), FeatureCache()
    cached(old, whole)
    before, expected = entries(whole), plain(new)
    small = FeatureCache(max_bytes=int(3.5 * before[0].stat().st_size))
    assert cached(new, small) == expected
    assert len(entries(small)) == 3 and not set(before) & set(entries(small))
    encodes.reset_mock()
    assert cached(new, small) == expected and encodes.call_count == 2


def test_a_full_disk_costs_only_time():
    def half_written(path, data):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    tracker, cache = Tracker(network()), FeatureCache()
    with patch.object(Path, "write_bytes", half_written):
        assert evaluate(tracker, [SCENE], cache).equals(evaluate(tracker, [SCENE]))
    assert not list(cache.folder.iterdir())


def test_tuning_changes_only_the_header(weights, encodes, capfd):
    tensors, header = read_tensors(weights)
    result = tune(weights, [SCENE], trials=6)
    assert encodes.call_count == SCENE.length and capfd.readouterr().err == ""
    assert evaluate(Tracker.from_pretrained(weights), [SCENE]).at[COMBINED, "HOTA"] == result.hota > 0
    assert all(result.settings[name] in [step / 20 for step in range(21)] for name in tuning.THRESHOLDS)
    assert "tuned on these same frames" in str(result)

    after, new_header = read_tensors(weights)
    torch.testing.assert_close(after, tensors, atol=0, rtol=0)
    (record,) = new_header["tuning"]
    assert (record["hota"], record["frames"]) == (result.hota, {SCENE.name: [1, 5]})
    restored = {f"tracking.{name}": value for name, value in record["previous"].items()}
    assert new_header["config"] | restored == header["config"]

    saved = weights.read_bytes()
    with patch.object(tuning, "_try", side_effect=AssertionError("the study is finished")):
        again = tune(weights, [SCENE], trials=6)
    assert again.previous == again.settings == result.settings and weights.read_bytes() == saved


def test_settings_stay_unless_beaten_and_out_is_a_copy(weights, tmp_path):
    saved, out = weights.read_bytes(), tmp_path / "new" / "tuned.safetensors"
    for hota in (None, 0.0):
        shutil.rmtree(FeatureCache().folder, ignore_errors=True)
        with patch.object(tuning, "_try", return_value=hota):
            tune(weights, [SCENE], out, trials=2)
        assert Tracker.from_pretrained(out).config == Tracker.from_pretrained(weights).config
    assert tune(weights, [SCENE], out, trials=6).hota > 0 and Tracker.from_pretrained(out).config.detect < 0.95
    assert weights.read_bytes() == saved


def bowl(tracker, settings, *_):
    return 50 - abs(settings["detect"] - 0.3) - abs(settings["patience"] - 7) / 20


def test_an_interrupted_study_ends_like_an_unbroken_one(tmp_path):
    def interrupted(*arguments):
        if spy.call_count == 12:
            raise KeyboardInterrupt
        return bowl(*arguments)

    tracker = Tracker(network())
    with patch.object(tuning, "_try", side_effect=interrupted) as spy:
        with pytest.raises(KeyboardInterrupt):
            search(tracker, [SCENE], FeatureCache(), 14, 0)
        resumed = search(tracker, [SCENE], FeatureCache(), 14, 0)
        assert len(resumed) == 14 and spy.call_count == 15
        assert resumed.equals(search(tracker, [SCENE], FeatureCache(tmp_path / "other"), 14, 0))


@pytest.mark.parametrize("changes", [{}, {"tracking.patience": 900, "tracking.detect": 0.98}])
def test_the_ranges_include_the_current_settings(changes, tmp_path):
    save_network(network(changes), tmp_path / "weights.safetensors")
    wanted = changes.get("tracking.patience", 90)
    with patch.object(tuning, "_try", lambda _, settings, *__: 99 - abs(settings["patience"] - wanted) / wanted):
        result = tune(tmp_path, [SCENE], trials=30)
    assert abs(result.settings["patience"] - wanted) < 0.25 * wanted
    assert Ranges.around(network(changes).config.tracking).threshold >= result.previous["detect"]


def test_the_tables_search_where_the_thesis_does():
    with patch.object(tuning, "_try", lambda _, settings, *__: settings["patience"] + settings["detect"]):
        tried = search(Tracker(network({"tracking.patience": 900})), [SCENE], FeatureCache(), 25, 0)
    assert tried["patience"].max() == 20 and tried[list(tuning.THRESHOLDS)].max(axis=None) == 0.9


def test_labels_of_other_classes_are_refused(weights):
    from_0 = replace(SCENE, truth=SCENE.truth.assign(**{"class": SCENE.truth["id"] % 2}))
    with pytest.raises(InputError, match="count both from 0, or both from 1"):
        tune(weights, [from_0], trials=1)


def test_studies_are_not_mixed():
    usual, cache = Tracker(network()), FeatureCache()
    studies = [
        (usual, SCENE, 0),
        (usual, SCENE, 1),
        (Tracker(network(seed=1)), SCENE, 0),
        (Tracker(network({"tracking.track_nms": 0.5})), SCENE, 0),
        (usual, replace(SCENE, truth=SCENE.truth[1:]), 0),
        (usual, replace(SCENE, fps=5), 0),
        (usual, replace(SCENE, unlabelled=((2, 2),)), 0),
        (usual, replace(SCENE, read_frame=lambda number: SCENE.read_frame(number) // 2), 0),
    ]
    assert len({tuning._study_name(tracker, [scene], cache, seed) for tracker, scene, seed in studies}) == len(studies)


@pytest.mark.parametrize("keep", [0, 0.9])  # tracks pile up, or ids do
def test_a_runaway_trial_is_abandoned(keep):
    tracker = Tracker(network({"tracking.detection_nms": 1, "tracking.track_nms": 1}))
    scene, settings = generate_scene(0, frames=60), {"detect": 0, "keep": keep, "patience": 0}
    with patch.object(Tracker, "step", autospec=True, side_effect=Tracker.step) as steps:
        assert tuning._try(tracker, settings, [scene], FeatureCache()) is None
    assert steps.call_count < (50 if keep else 10)


def test_refusals_come_before_any_work(weights, tmp_path, encodes):
    other = tmp_path / "other.safetensors"
    save_network(network(seed=1), other)
    for arguments, cause in [
        ((None, [SCENE]), "shipped"),
        ((SHIPPED_WEIGHTS, [SCENE]), "shipped"),
        ((weights, [SCENE], SHIPPED_WEIGHTS), "shipped"),
        ((weights, [SCENE], other), "other weights"),
        ((weights, [SCENE], other / "below"), "cannot write"),
        ((tmp_path / "absent", [SCENE]), "no such file"),
        ((weights, []), "labelled objects"),
        ((weights, [replace(SCENE, truth=None)]), "ground truth"),
        ((weights, [SCENE], None, 0), "at least one trial"),
    ]:
        with pytest.raises(InputError, match=cause):
            tune(*arguments)
    assert not encodes.called


def test_weights_that_training_replaces_meanwhile_are_left_alone(weights):
    def train_on(*_):
        save_network(network(seed=1), weights)
        return 99.0

    with patch.object(tuning, "_try", train_on), pytest.raises(InputError, match="changed during tuning"):
        tune(weights, [SCENE], trials=1)
    assert "tuning" not in read_tensors(weights)[1]


def test_a_damaged_study_is_named(weights):
    with patch.object(tuning, "_try", bowl):
        tune(weights, [SCENE], trials=1)
    (study,) = FeatureCache().folder.glob("*.sqlite")
    study.write_text("not a database" * 100)
    with pytest.raises(InputError, match=study.name):
        tune(weights, [SCENE], trials=1)
