"""Each setting changes what it should. A setting that is missing here fails the last test."""

from functools import cache

import numpy as np
import pytest
import torch

from mqsmot.config import Config
from mqsmot.data.clips import Clips
from mqsmot.data.scenes import generate_scene
from mqsmot.data.splits import Source
from mqsmot.model.network import Network
from mqsmot.presets import TOY
from mqsmot.tracking.tracker import Tracker
from mqsmot.training.start import settle
from mqsmot.training.trainer import Team, Trainer

BASE = TOY.set(
    {
        "training.recipe": "last_frame",
        "training.steps": 2,
        "training.batch": 2,
        "training.warm_up": 0,
        "training.max_gradient": 1e9,  # clipping would let any new gradient change all updates
        "clips.frames": 2,
        "clips.gaps": (2, 2),
        "tracking.keep": 0,
    }
)
TPM = {"motion.model": "tpm", "motion.entry": "shadow"}
THREE_FRAMES = {"clips.frames": 3}
LEARNED = {"model.base": "deformable", "model.geometry": "absolute"}

# setting: (the values to compare with the default, the other settings that it needs)
TRAINING = {
    "model.neck": (["projections"], {}),
    "model.encoder_layers": ([1], {}),
    "model.base": (["deformable", "two_stage", "dab"], {}),
    "model.geometry": (["absolute"], {}),
    "model.dino": (["original"], {"model.geometry": "absolute"}),
    "model.dense_proposals": ([False], {}),
    "model.shortlist": ([16], {"model.dense_proposals": False}),
    "model.cues": ([False], {}),
    "model.refine": ([False], {}),
    "model.look_forward_twice": ([True], {}),
    "model.background_class": ([True], {"loss.quality": False}),
    "model.cascaded_mask": ([True], {}),
    "model.mask_shadows": ([True], TPM),
    "model.previous_frame": ([True], LEARNED),
    "model.interaction": ([True], {"training.recipe": "all_frames"}),
    "model.classes": ([(1, 2)], {}),
    "motion.model": (["none", "tpm"], THREE_FRAMES),
    "motion.entry": (["shadow", "points"], {}),
    "motion.start_after": ([0.5], THREE_FRAMES),
    "motion.kalman_noise": ([(0.2, 0.1, 0.01)], THREE_FRAMES),
    "motion.fit_kalman": ([True], THREE_FRAMES),
    "motion.memory": ([2], TPM),
    "motion.relative": ([True], TPM),
    "motion.standardise": ([True], TPM),
    "motion.prediction_weight": ([0], TPM),
    "motion.decoder_loss": ([False], TPM),
    "motion.pseudo_histories": ([False], TPM),
    "motion.history_noise": (["fitted_relative", "gaussian"], TPM),
    "motion.gaussian_deviation": ([0.03], {**TPM, "motion.history_noise": "gaussian"}),
    "motion.dropped_steps": ([0.8], TPM),
    "clips.frames": ([3], {}),
    "clips.gaps": ([(1, 1)], {}),
    "clips.backwards": ([False], {}),
    "clips.style": (["trackformer", "motr", "whole"], {}),
    "clips.shift": ([0.3], {"clips.style": "whole"}),
    "clips.long_side": ([256], {"clips.style": "motr"}),
    "clips.crop": ([(96, 128)], {}),
    "clips.zoom": ([(1.5, 2)], {}),
    "clips.drift": ([0.1], {}),
    "clips.colour": ([0], {}),
    "clips.obstacles": ([3], {}),
    "denoising.groups": ([0, 3], {}),
    "denoising.noise": ([0.1], {}),
    "denoising.labels": ([1], {}),
    "denoising.tracked": (["query", "none"], {}),
    "denoising.untracked": ([False], {"training.false_negatives": 0.5}),
    "denoising.equation": (["2.23"], {}),
    "denoising.size_only": ([True], {}),
    "denoising.contrastive": ([True], {}),
    "denoising.conditional": ([True], {}),
    "loss.class_weight": ([1], {}),
    "loss.l1_weight": ([3], {}),
    "loss.giou_weight": ([1], {}),
    "loss.quality": ([False], {}),
    "loss.min_visibility": ([0.9], {}),
    "loss.conflict": (["gc", "cola", "rfs"], {}),
    "training.recipe": (["all_frames", "streams"], {}),
    "training.frozen_features": ([True], {}),
    "training.queries": ([8], {}),
    "training.false_negatives": ([0.9], {}),
    "training.false_positives": ([0.9], {}),
    "training.ghosts": ([True], {"training.recipe": "all_frames", "tracking.detect": 0}),
    "training.anchor_noise": ([0], {}),
    "training.optimiser": (["adamw"], {}),
    "training.learning_rate": ([1e-3], {}),
    "training.slow_rate": ([0.1], {}),
    "training.weight_decay": ([5], {}),
    "training.warm_up": ([5], {}),
    "training.schedule": (["drop"], {}),
    "training.decay_from": ([0.9], {}),
    "training.max_gradient": ([1e-6], {}),
    "training.averaging": ([0], {}),
    "training.seed": ([1], {}),
}
TRACKING = {
    "image_size": ([(192, 240)], {}),
    "limit_area": ([True], {"image_size": (128, 128)}),
    "size_multiple": ([48], {}),
    "reuse": ([0.25], {}),
    "queries": ([3], {}),
    "detect": ([0.9], {}),
    "keep": ([0.85], {}),
    "revive": ([0.95], {"keep": 0.7}),
    "patience": ([0], {"keep": 0.7}),
    "frame_rate": ([60], {}),
    "detection_nms": ([0.0], {"detect": 0.1}),
    "track_nms": ([0.1], {}),
    "motion": (["none"], {}),
    "entry": (["shadow", "points"], {}),
    "move_inactive": ([False], {"keep": 0.7}),
}
SIZES = {"model.width": 96, "model.heads": 6, "model.points": 2, "model.feedforward": 32, "model.decoder_layers": 1}
SIZES |= {"motion.width": 64, "motion.layers": 2, "model.trunk": "resnet50"}
TESTED_ELSEWHERE = {
    *("model.identity_head", "tracking.follow_camera", "tracking.end_at_cuts", "tracking.remember"),  # test_remembering
    *("model.queries", "clips.still_frames", "clips.still_zoom", "clips.still_drift"),  # below
    *(f"training.{name}" for name in ("steps", "epochs", "batch", "micro_batch", "workers")),  # test_training
    *(f"training.{name}" for name in ("save_every", "validate_every", "detector")),  # test_training, test_published
    *("training.snapshots", "model.names"),  # test_training, test_own_data
    "tracking.int8",  # test_trunk
    "motion.warm_up",  # test_motion
    *("clips.passers_by", "clips.cut_outs", "clips.tiled"),  # test_pasting
}


def cases(table):
    listed = [(name, value, needs) for name, (values, needs) in table.items() for value in values]
    return [pytest.param(*case, id=f"{case[0]}={case[1]}") for case in listed]


@cache
def crowded():
    return [Source([generate_scene(seed, people=12) for seed in range(3)], weight=1)]


def weights_after_training(config):
    "Weights of one name start the same in any network, and none at zero, so that a change must come from the method."
    config = settle(config, crowded())
    network = Network(config)
    for name, weight in network.named_parameters():
        rng = torch.Generator().manual_seed(sum(name.encode()))
        weight.data = torch.randn(weight.shape, generator=rng) * 0.05 + ("norm.weight" in name)
    trainer, clips = Trainer(network, Team()), Clips(crowded(), config)
    for step in range(config.training.steps):
        trainer.backward([clips[step, slot] for slot in trainer.tracks])
        trainer.update()
    watched = [trainer.averaged.decoder.layers[0].self_attention, trainer.averaged.trunk, trainer.averaged.motion]
    return [[weight.flatten() for weight in part.parameters()] for part in watched]


def same(ours, theirs):
    "Whether the parts that both networks have are equal."
    return all(torch.equal(torch.cat(a), torch.cat(b)) for a, b in zip(ours, theirs, strict=True) if a and b)


baseline = cache(weights_after_training)


def test_an_unchanged_configuration_repeats_exactly():
    for config in BASE, BASE.set(TPM):
        assert same(weights_after_training(config), baseline(config))


@pytest.mark.parametrize(("name", "value", "needs"), cases(TRAINING))
def test_training_switch(name, value, needs):
    config = BASE.set(needs)
    assert not same(weights_after_training(config.set({name: value})), baseline(config))


@pytest.mark.parametrize(("name", "value", "needs"), cases(TRACKING))
def test_tracking_switch(name, value, needs, toy_weights):
    def boxes(**settings):
        tracker = Tracker.from_pretrained(toy_weights, **settings)
        return np.concatenate(
            [tracker.update(*frame).boxes for frame in generate_scene(77, people=8, frames=25).frames()]
        )

    assert not np.array_equal(boxes(**needs), boxes(**needs, **{name: value}))


@pytest.mark.parametrize(("name", "value"), SIZES.items())
def test_size(name, value):
    def count(config):
        return sum(weight.numel() for weight in Network(config).parameters())

    assert count(BASE.set(TPM).set({name: value})) != count(BASE.set(TPM))


def test_number_of_queries():
    network = Network(BASE.set({"model.queries": 5}))
    (queries,), _ = network.base(network.encode(torch.zeros(1, 3, 128, 160, dtype=torch.uint8)))
    assert len(queries) == 5


def test_stills_become_clips():
    def played(**changes):
        config = TOY.set({f"clips.still_{name}": value for name, value in changes.items()})
        clips = Clips([Source([generate_scene(0).part(9, 9)], weight=1)], config)
        return [clips[step, 0][0] for step in range(4)]

    assert [sample.position for sample in played(frames=3)] == [0, 1, 2, 0]
    still, moving = played(drift=0), played(drift=0.2)
    assert still[0].image.equal(still[1].image) and not moving[0].image.equal(moving[1].image)
    heights = [played(zoom=(zoom, zoom), drift=0)[0].targets.boxes[:, 3].max() for zoom in (0.5, 1)]
    assert heights[1] / heights[0] == pytest.approx(2, rel=0.01)


def test_every_setting_has_a_test():
    assert {*TRAINING, *(f"tracking.{name}" for name in TRACKING), *SIZES, *TESTED_ELSEWHERE} == set(Config().flat())
