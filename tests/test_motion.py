"""Motion models, their noise, their made-up histories, their benchmark and their training with the tracker."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from mqsmot.boxes import iou, refine_relative, relative_error
from mqsmot.data.clips import Clips
from mqsmot.data.scenes import generate_scene
from mqsmot.data.splits import Source
from mqsmot.evaluation.validation import validator
from mqsmot.files import InputError
from mqsmot.lab.datasets import Data
from mqsmot.measurements.motion import METHODS, Plan, contest
from mqsmot.model.checkpoints import load_network, save_network, write_tensors
from mqsmot.model.network import Network
from mqsmot.model.queries import NOBODY
from mqsmot.motion.base import StayInPlace
from mqsmot.motion.fitting import Task, fit_filter, fit_kalman, trajectories_of
from mqsmot.motion.histories import pseudo_history
from mqsmot.motion.kalman import KalmanFilter
from mqsmot.motion.models import MOTION_MODELS
from mqsmot.motion.noise import FittedNoise, GaussianNoise
from mqsmot.motion.tpm import SEEN, TYPICAL, VARIATION, TrajectoryPredictor, features, prediction_loss
from mqsmot.presets import PRESETS, THESIS, TOY
from mqsmot.training.loop import train
from mqsmot.training.start import inherit
from mqsmot.training.step import Slot, Turn, play

both_variants = pytest.mark.parametrize("relative", [False, True])


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def walks(tracks, steps, seed=0):
    """[tracks, steps, 4] boxes that drift and jitter."""
    generator = rng(seed)
    starts = torch.tensor([0.3, 0.3, 0.1, 0.2]) * (1 + torch.rand(tracks, 1, 4, generator=generator))
    return starts + (0.002 * torch.randn(tracks, steps, 4, generator=generator)).cumsum(1)


def watch(motion, boxes, dt=1.0):
    scores = torch.full((len(boxes),), 0.9)
    state = motion.start(boxes[:, 0], scores)
    for step in range(1, boxes.shape[1]):
        state = motion.observe(motion.elapse(state, dt), boxes[:, step], scores)
    return state


def random_tpm(**options):
    """An untrained TPM stays in place, which would hide most mistakes."""
    torch.manual_seed(0)
    tpm = TrajectoryPredictor(**{"width": 64} | options)
    torch.nn.init.normal_(tpm.head[-1].weight, std=0.1)
    return tpm


def next_boxes(motion, state, dt=1.0):
    return motion.forecast(motion.elapse(state, dt)).boxes


class TextbookFilter:
    """One track, eight states and whole matrices."""

    def __init__(self, box):
        self.x = np.concatenate([self.measure(box), np.zeros(4)])
        self.P = np.diag(self.variances(2 / 20, 1e-2) + self.variances(10 / 160, 1e-5))

    def measure(self, box):
        return np.array([box[0], box[1], box[2] / box[3], box[3]])

    def variances(self, per_height, of_aspect):
        variance = (per_height * self.x[3]) ** 2
        return [variance, variance, of_aspect**2, variance]

    def predict(self, dt):
        F, Q = np.eye(8) + dt * np.eye(8, k=4), np.diag(self.variances(1 / 20, 1e-2) + self.variances(1 / 160, 1e-5))
        self.x, self.P = F @ self.x, F @ self.P @ F.T + dt * Q

    def update(self, box):
        H, R = np.eye(4, 8), np.diag(self.variances(1 / 20, 1e-1))
        K = self.P @ H.T @ np.linalg.inv(H @ self.P @ H.T + R)
        self.x, self.P = self.x + K @ (self.measure(box) - H @ self.x), (np.eye(8) - K @ H) @ self.P


@pytest.mark.parametrize("dt", [1, 0.5, 3])
def test_kalman_matches_the_textbook(dt):
    boxes, scores, kalman = walks(3, 30).double(), torch.ones(3), KalmanFilter()
    state, textbooks = kalman.start(boxes[:, 0], scores), [TextbookFilter(box) for box in boxes[:, 0].numpy()]
    for step in range(1, 30):
        state = kalman.elapse(state, dt)
        forecast, seen = kalman.forecast(state), step % 7 < 4
        for track, textbook in enumerate(textbooks):
            textbook.predict(dt)
            x, y, aspect, height = textbook.x[:4]
            np.testing.assert_allclose(forecast.boxes[track], [x, y, aspect * height, height], rtol=1e-9)
            np.testing.assert_allclose(forecast.spread[track], textbook.P.diagonal()[:2] ** 0.5 / height, rtol=1e-9)
            if seen:
                textbook.update(boxes[track, step].numpy())
        if seen:
            state = kalman.observe(state, boxes[:, step], scores)


def test_velocities_divide_by_the_gap():
    tpm, score = TrajectoryPredictor(memory=4, width=32), torch.ones(1)
    box, velocity = torch.tensor([[0.2, 0.5, 0.1, 0.2]]), torch.tensor([0.01, -0.02, 0.001, 0.002])
    state = tpm.start(box, score)
    state = tpm.observe(tpm.elapse(tpm.elapse(state, 1), 2), box + 3 * velocity, score)
    state = tpm.observe(tpm.elapse(state, 0.5), box + 3.5 * velocity, score)
    assert_close(features(tpm.elapse(state, 7))[0, :, 4:8], torch.stack([velocity] * 2 + [0 * velocity] * 2))


@both_variants
@pytest.mark.parametrize("tracks, steps", [(0, 3), (2, 1), (2, 15)])
@pytest.mark.parametrize("training", [False, True])
def test_untrained_tpm_stays_in_place(relative, tracks, steps, training):
    tpm, boxes = TrajectoryPredictor(relative=relative).train(training), walks(tracks, steps)
    with torch.set_grad_enabled(training), torch.autocast("cpu", torch.bfloat16):
        forecast = tpm.forecast(tpm.elapse(watch(tpm, boxes), 2.5))
    assert_close(forecast.boxes, boxes[:, -1])
    assert forecast.spread.shape == (tracks, 2)


@both_variants
def test_tracks_do_not_see_each_other(relative):
    tpm = random_tpm(relative=relative)
    states = [watch(tpm, walks(1, steps, seed=steps)) for steps in (1, 4, 12)]
    assert_close(next_boxes(tpm, torch.cat(states)), torch.cat([next_boxes(tpm, state) for state in states]))


@both_variants
def test_empty_slots_play_no_part(relative):
    short, long = (random_tpm(relative=relative, memory=memory) for memory in (3, 10))
    assert_close(*(next_boxes(tpm, watch(tpm, walks(2, 3))) for tpm in (short, long)))


@pytest.mark.parametrize("option", [{"memory": 3}, {"width": 32}, {"layers": 2}, {"relative": True}])
def test_each_option_changes_the_forecast(option):
    plain, changed = (next_boxes(tpm, watch(tpm, walks(2, 12))) for tpm in (random_tpm(), random_tpm(**option)))
    assert (plain - changed).abs().max() > 1e-4


def test_relative_tpm_ignores_place_and_scale():
    tpm, boxes, shift = random_tpm(relative=True), walks(2, 12), torch.tensor([0.3, 0.1, 0, 0])
    assert_close(next_boxes(tpm, watch(tpm, boxes / 2 + shift)), next_boxes(tpm, watch(tpm, boxes)) / 2 + shift)


@both_variants
def test_hidden_tracks_keep_moving_and_keep_a_size(relative):
    tpm = random_tpm(relative=relative)
    start = state = watch(tpm, walks(4, 12))
    path = []
    for _ in range(40):
        state = tpm.elapse(state, 1)
        path.append(tpm.forecast(state).boxes)
    strides = torch.stack(path).diff(dim=0)[10:, :, :2]
    assert strides.norm(dim=-1).min() > 1e-4
    assert_close(strides, strides[0].expand_as(strides))
    assert_close(path[-1], next_boxes(tpm, start, 40))
    torch.nn.init.constant_(tpm.head[-1].bias, -100)
    assert (next_boxes(tpm, start, 1000)[:, 2:] > 0).all()


@both_variants
def test_gradient_reaches_every_weight_but_not_the_history(relative):
    tpm, boxes = random_tpm(relative=relative), walks(3, 6).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        forecast = next_boxes(tpm, watch(tpm, boxes))
    prediction_loss(forecast, boxes[:, 0].detach()).sum().backward()
    assert boxes.grad is None
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in tpm.parameters())


def test_standardising_folds_into_the_first_and_last_layer():
    """With the constants in its weights, the network is the thesis's: raw features in, and the offset out."""
    tpm, plain = random_tpm(standardise=True), random_tpm()
    state = tpm.elapse(torch.cat([watch(tpm, walks(2, steps, seed=steps)) for steps in (1, 4, 12)]), 1)
    expected = tpm.forecast(state).boxes - state[:, 0, :4]
    assert (plain.forecast(state).boxes - state[:, 0, :4] - expected).abs().max() > 1e-4
    with torch.no_grad():
        first, last = plain.embed[0], plain.head[-1]
        first.weight /= torch.tensor(VARIATION)
        first.bias -= first.weight @ torch.tensor(TYPICAL)
        last.weight /= 100
        last.bias /= 100
    assert_close(plain._pace(state), expected, atol=1e-7, rtol=1e-4)


def test_a_stored_tpm_reads_raw_features_and_the_presets_of_the_two_texts_standardise(tmp_path):
    network = Network(TOY.set({"motion.model": "tpm"}))
    network.motion = random_tpm(width=32)
    settings = {name: value for name, value in network.config.flat().items() if name != "motion.standardise"}
    write_tensors(tmp_path / "old.safetensors", network.state_dict(), {"config": settings})
    loaded, state = load_network(tmp_path / "old.safetensors").motion, watch(network.motion, walks(2, 5))
    inputs = []
    loaded.embed.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    assert torch.equal(next_boxes(loaded, state), next_boxes(network.motion, state))
    assert torch.equal(inputs[0], features(loaded.elapse(state, 1)))
    for name, config in PRESETS.items():
        assert MOTION_MODELS["tpm"](config.motion).standardise == (name not in ("lite", "toy"))


def test_a_relative_tpm_is_not_standardised():
    plain, asked = (random_tpm(relative=True, standardise=wanted) for wanted in (False, True))
    assert torch.equal(*(next_boxes(tpm, watch(tpm, walks(2, 5))) for tpm in (plain, asked)))


@pytest.mark.parametrize("before, now", [(False, True), (True, False), (True, True)])
@both_variants
def test_an_inherited_tpm_forecasts_as_it_did(before, now, relative, tmp_path):
    config = TOY.set({"motion.model": "tpm", "motion.relative": relative})
    earlier, heir = (Network(config.set({"motion.standardise": wanted})) for wanted in (before, now))
    earlier.motion = random_tpm(width=32, relative=relative, standardise=before)
    save_network(earlier, tmp_path / "weights.safetensors")
    inherit(heir, tmp_path)
    assert_close(*(next_boxes(each.motion, watch(each.motion, walks(2, 5)), 5) for each in (earlier, heir)))


def test_prediction_loss_bends_at_one():
    assert_close(prediction_loss(torch.tensor([[0.2, -0.2, 0, 3]]), torch.zeros(1, 4)), torch.tensor([2.54]))


def test_spread_follows_the_residuals_and_is_saved():
    tpm, truth = random_tpm(), walks(500, 1)[:, 0]
    for error in [0.5] + [0.1] * 20:
        tpm.record_residuals(truth + error * truth[:, 3:] * torch.tensor([1, -2, 0, 0]), truth)
    tpm.record_residuals(truth[:0], truth[:0])
    tpm.record_residuals(truth * torch.nan, truth)
    loaded = random_tpm()
    loaded.load_state_dict(tpm.state_dict())
    assert_close(loaded.forecast(watch(loaded, walks(1, 2))).spread, torch.tensor([[0.1, 0.2]]), atol=1e-3, rtol=0)


def test_fitted_noise_ties_scores_to_errors_and_forgets():
    noise, truth = FittedNoise(relative=True), walks(1000, 1)[:, 0]
    noise.record(2 * truth, truth, torch.zeros(1000))
    errors = 0.05 * torch.randn(1000, 4, generator=rng(1))
    for rows in torch.arange(1000).split(300):
        noise.record(refine_relative(truth, errors)[rows], truth[rows], 0.6 + errors[rows, 2])
    loaded = FittedNoise(relative=True)
    loaded.load_state_dict(noise.state_dict())
    noisy, scores = loaded.perturb(truth, rng())
    drawn = relative_error(noisy, truth)
    assert_close(drawn.std(0), torch.full((4,), 0.05), atol=0.006, rtol=0)
    assert_close(scores, 0.6 + drawn[:, 2], atol=1e-3, rtol=0)


@pytest.mark.parametrize("pairs, factor", [(0, 1), (3, 1), (50, 1 + 2 * (1 - 1.5) / 2.5), (2000, 0.6)])
def test_fitted_noise_starts_small_and_survives_identical_errors(pairs, factor):
    noise, truth = FittedNoise(), walks(2000, 1)[:, 0]
    noise.record(1.5 * truth[:pairs], truth[:pairs], torch.ones(pairs))
    noise.record(truth[:1] * torch.inf, truth[:1], torch.ones(1))
    assert_close(noise.perturb(truth, rng())[0], factor * truth, rtol=0.06, atol=0)


@both_variants
@pytest.mark.parametrize("deviation", [0.01, 0.03])
def test_gaussian_noise_has_its_deviation(deviation, relative):
    truth = walks(2000, 1)[:, 0]
    noisy, scores = GaussianNoise(deviation, relative).perturb(truth, rng())
    unit = truth[:, 2:].repeat(1, 2) if relative else truth
    assert_close(((noisy - truth) / unit).std(0), torch.full((4,), deviation), rtol=0.1, atol=0)
    assert 0.8 < scores.min() < scores.max() <= 1


def history(motion, boxes, present, deviation=0.0, drop=0.0, dt=2.0, seed=0):
    past, noise = boxes[:, :-1].where(present[..., None], torch.nan), GaussianNoise(deviation)
    return pseudo_history(motion, past, present, boxes[:, -1], torch.ones(len(boxes)), dt, noise, drop, rng(seed))


@pytest.mark.parametrize("motion", [StayInPlace(), KalmanFilter(), TrajectoryPredictor(width=32)], ids=type)
def test_pseudo_history_is_what_tracking_would_have_seen(motion):
    boxes, score = walks(3, 5), torch.ones(1)
    present = torch.tensor([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]]).bool()
    for track, state in enumerate(history(motion, boxes, present)):
        first, *later = [*present[track].nonzero()[:, 0].tolist(), 4]
        expected = motion.start(boxes[track, first][None], score)
        for step in range(first + 1, 5):
            expected = motion.elapse(expected, 2)
            if step in later:
                expected = motion.observe(expected, boxes[track, step][None], score)
        assert_close(next_boxes(motion, state[None]), next_boxes(motion, expected))
        assert state.isfinite().all()
        if isinstance(motion, TrajectoryPredictor):
            assert_close(features(state[None]), features(expected))
    assert_close(history(motion, boxes[:, 4:], present[:, :0]), motion.start(boxes[:, 4], torch.ones(3)))
    assert len(history(motion, boxes[:0], present[:0])) == 0


def test_pseudo_history_spoils_only_the_past():
    tpm, boxes, present = TrajectoryPredictor(width=32), walks(200, 10), torch.ones(200, 9, dtype=torch.bool)
    state = history(tpm, boxes, present, deviation=0.02, drop=0.3)
    assert torch.equal(state[:, 0, :4], boxes[:, -1])
    assert state[:, 1:, SEEN].mean() == pytest.approx(0.7, abs=0.04)
    assert torch.equal(state, history(tpm, boxes, present, deviation=0.02, drop=0.3))
    assert not torch.equal(state, history(tpm, boxes, present, deviation=0.02, drop=0.3, seed=1))
    assert not torch.equal(state, history(tpm, boxes, present, drop=0.3))


def test_trajectories_are_normalised_and_keep_their_gaps():
    scene = generate_scene(0, frames=5, people=1, size=(200, 100))
    scene.truth[["left", "top", "width", "height"]] = [20.0, 10.0, 40.0, 50.0]
    scene.truth["counted"] = scene.truth["frame"].isin([2, 4])
    box = [0.2, 0.35, 0.2, 0.5]
    assert_close(trajectories_of(scene), [torch.tensor([box, [torch.nan] * 4, box])], equal_nan=True)


def test_windows_hold_one_trajectory_and_none_of_its_future():
    trajectories = [torch.tensor([[frame, person, 1.0, 1.0] for frame in range(30)]) for person in range(3)]
    windows = Task(spacing=2, ahead=5, steps=8, deviation=0).draw(trajectories, 300, rng())
    expected = windows.truth[:, None] - torch.arange(19, 4, -2)[:, None] * torch.tensor([1, 0, 0, 0])
    assert_close(windows.boxes[windows.seen], expected[windows.seen])
    assert windows.seen[:, -1].all() and not windows.seen.all()


def test_fit_repeats_and_finds_the_measurement_noise():
    steady = [box + torch.arange(100)[:, None] * torch.tensor([0.003, 0, 0, 0]) for box in walks(5, 1)]
    fitted = fit_kalman(steady)
    assert fitted == fit_kalman(steady) != fit_kalman(steady, seed=1)
    assert fitted != fit_kalman(steady, dt=5)
    assert 0.015 < fitted[2] < 0.045 < fit_kalman(steady, deviation=0.1)[2]
    with pytest.raises(InputError, match="no trajectory has two boxes"):
        fit_kalman([steady[0][:1]])


def test_fitting_the_aspect_helps_when_it_changes():
    waving = [box * (1 + (torch.arange(99)[:, None] / 3).sin() * torch.tensor([0, 0, 0.4, 0])) for box in walks(3, 1)]
    task = Task(steps=8)
    windows = task.draw(waving, 200, rng())
    plain, free = (task.forecast(fit_filter(task, windows, aspect), windows).boxes for aspect in (False, True))
    assert (free - windows.truth)[:, 2].abs().mean() < 0.6 * (plain - windows.truth)[:, 2].abs().mean()


def test_the_contest():
    plan = Plan(deviation=0.02, steps=5, windows=100, tasks=((1, 2),), updates=40, width=32)
    found = {method: contest(Data("MOT17", "generated"), method, plan, matched=True) for method in METHODS}
    means = pd.Series({method: each["overlaps"]["spacing 1 ahead 2"] for method, each in found.items()})
    assert means.nunique() == 7
    assert min(means["Kalman fitted"], means["TPM relative with GIoU loss"]) > means["stay in place"]
    assert found["Kalman fitted"]["matcher"]["AssA"] > found["stay in place"]["matcher"]["AssA"]


PAPER_RECIPE = TOY.set(
    {
        "clips.frames": 3,
        "motion.entry": "points",
        "training.recipe": "last_frame",
        "training.false_negatives": 0.5,
        "training.false_positives": 0.5,
        "loss.min_visibility": 0,
        "clips.gaps": (6, 10),
        "clips.style": "whole",
    }
)


def arrivals(config, sources, monkeypatch):
    """For each of 16 clips, its frames with the tracks that arrive in them."""
    turns, ask = [], Turn.ask
    monkeypatch.setattr(Turn, "ask", lambda turn, *arguments: turns.append(turn) or ask(turn, *arguments))
    torch.manual_seed(0)
    network, clips = Network(config), Clips(sources, config)
    slots = [Slot(clips[step, 0], network.no_tracks(network.motion), rng(step)) for step in range(16)]
    play(network, network.guidance(), slots)
    return [[(turn.sample.targets, turn.tracks) for turn in turns if turn.slot is slot] for slot in slots]


def test_three_frames_spoil_the_tracks_once_before_the_last(sources, monkeypatch):
    offered = kept = false = waiting = 0
    for (first, _), (second, midway), (_, last) in arrivals(PAPER_RECIPE, sources, monkeypatch):
        assert sorted(midway.ids.tolist()) == sorted(first.ids.tolist())
        real = last[last.ids != NOBODY]
        in_first, in_second = torch.isin(real.ids, first.ids), torch.isin(real.ids, second.ids)
        assert torch.equal(real.motion[:, 1].any(-1), in_first & in_second)  # seen twice, so it has a velocity
        assert torch.equal(real.unseen > 0, ~in_second)
        for track in real.ids[~in_second]:
            assert torch.equal(last.content[last.ids == track], midway.content[midway.ids == track])
        offered += len({*first.ids.tolist(), *second.ids.tolist()})
        kept, false, waiting = kept + len(real), false + len(last) - len(real), waiting + (~in_second).sum()
    assert waiting and (kept / offered, false / offered) == pytest.approx((0.5, 0.5), abs=0.15)


@pytest.mark.parametrize("recipe, reaches", [("last_frame", False), ("all_frames", True)])
def test_no_tracking_threshold_reaches_the_recipe_of_the_two_texts(recipe, reaches, sources, monkeypatch):
    lenient = {"detect": 0, "keep": 0, "revive": 0, "patience": 99, "detection_nms": 1, "track_nms": 1}
    strict = {"detect": 1, "keep": 1, "revive": 1, "patience": 0, "detection_nms": 0, "track_nms": 0}
    states = []
    for thresholds in lenient, strict:
        config = PAPER_RECIPE.set({"training.recipe": recipe} | {f"tracking.{k}": v for k, v in thresholds.items()})
        states.append([clip[-1][1].motion.tolist() for clip in arrivals(config, sources, monkeypatch)])
    assert (states[0] != states[1]) == reaches


@pytest.mark.slow
def test_the_thesis_at_toy_size_learns_to_track(sources, tmp_path):
    """Only sizes, rates and the pictures change. The queries, losses, denoising, TPM and shadows are the thesis's."""
    sizes = ("trunk", "width", "heads", "feedforward", "decoder_layers", "queries")
    small = [*(f"model.{name}" for name in sizes), "motion.width", "tracking.image_size", "tracking.frame_rate"]
    config = THESIS.set(
        {
            **{name: TOY.flat()[name] for name in small},
            **{"model.encoder_layers": 1, "clips.style": "whole", "clips.gaps": (0, 2), "tracking.detect": 0.4},
            **{"training.steps": 600, "training.batch": 4, "training.micro_batch": 4, "training.workers": 0},
            **{"training.learning_rate": 2e-3, "training.slow_rate": 1, "training.warm_up": 10},
        }
    )
    network, _ = train(config, sources, tmp_path)
    validate = validator([generate_scene(seed) for seed in range(1000, 1005)])
    tracked = validate(network)
    detected = validate(load_network(tmp_path, {"tracking.keep": 1, "tracking.revive": 1}))  # no track goes on
    print(f"on unseen scenes: {tracked}, and with no track continued {detected}")
    assert tracked["HOTA"] > 35 and tracked["AssA"] > 45 > 3 * detected["AssA"]


@pytest.mark.parametrize(("weight", "learns"), [(50, True), (0, False)])
def test_a_warm_up_teaches_the_tpm_before_the_first_step(weight, learns, tmp_path):
    *scenes, unseen = (generate_scene(seed, fps=3) for seed in range(9))
    tpm = {"motion.model": "tpm", "motion.standardise": True, "motion.warm_up": 200, "motion.prediction_weight": weight}
    config = TOY.set({**tpm, "training.steps": 1, "training.learning_rate": 1e-3})
    network, task = train(config, [Source(scenes, weight=1)], tmp_path)[0], Task(dt=10 / 3)
    windows = task.draw(trajectories_of(unseen), 300, torch.Generator().manual_seed(0))
    ours, still = (
        iou(task.forecast(each, windows).boxes, windows.truth).mean() for each in (network.motion, StayInPlace())
    )
    assert (ours > still + 0.1) == learns
