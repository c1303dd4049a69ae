import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from mqsmot.data.clips import Clips, stack_images
from mqsmot.data.scenes import generate_scene, write_sequence
from mqsmot.data.splits import Source, read_split
from mqsmot.evaluation.validation import validator
from mqsmot.files import InputError
from mqsmot.model.checkpoints import load_network, read_tensors
from mqsmot.model.network import Network
from mqsmot.model.queries import Kind, Queries
from mqsmot.presets import TOY
from mqsmot.tensors import under
from mqsmot.tracking.feature_cache import FeatureCache
from mqsmot.training.denoising import denoising_queries
from mqsmot.training.loop import train
from mqsmot.training.trainer import Team, Trainer

THESIS_RECIPE = {"training.recipe": "last_frame", "clips.frames": 2, "motion.model": "tpm", "motion.entry": "shadow"}


def command(data, out, changes, processes=1):
    launcher = [
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
        "-m",
    ]
    program = [sys.executable, "-m", *(launcher if processes > 1 else []), "mqsmot"]
    settings = [f"{name}={value}" for name, value in changes.items()]
    return [*program, "train", data, "--out", out, "--preset", "toy", "--set", *settings]


def state_in(folder):
    return read_tensors(folder / "state.safetensors")[0]


def test_toy_learns_to_track_unseen_scenes(toy_weights):
    validate = validator([generate_scene(seed) for seed in range(1000, 1005)])
    untrained = max(
        validate(Network(TOY.set({"tracking.detect": low, "tracking.keep": low})))["HOTA"] for low in (0, 0.5)
    )
    trained = validate(load_network(toy_weights))["HOTA"]
    print(f"HOTA on unseen scenes: {untrained} untrained, {trained} trained")
    assert untrained < 20 and trained > 60


@pytest.mark.parametrize(
    "changes", [{}, {"model.geometry": "absolute", "model.cascaded_mask": True}, {"model.base": "dab"}]
)
def test_denoising_queries_never_reach_matching_queries(changes, sources):
    network = Network(TOY.set({**changes, "denoising.contrastive": True}))
    (sample,) = Clips(sources, network.config)[0, 0]
    features = network.encode(stack_images([sample]))
    (objects,), _ = network.base(features)
    tracks = replace(objects[:2], kind=torch.tensor([Kind.TRACK] * 2), owner=torch.arange(2))
    noisy = denoising_queries(sample.targets, tracks, network.denoising_content, network.config, torch.Generator())

    def answers(first_group):
        (found,) = network.answer([Queries.cat([objects, tracks, first_group, noisy[noisy.group > 1]])], features)
        changed = torch.arange(len(first_group)) + len(objects) + len(tracks)
        others = found[~torch.isin(torch.arange(len(found)), changed)]
        return found.logits[changed], (others.logits, others.boxes, others.content)

    group = noisy[noisy.group == 1]
    own, others = answers(group)
    own_after, others_after = answers(replace(group, content=10 * group.content, anchors=group.anchors.flip(0)))
    assert not torch.allclose(own, own_after)
    assert_close(others_after, others, atol=0, rtol=0)


@pytest.fixture(scope="module")
def half_empty(tmp_path_factory):
    "Scenes on disk, one of which shows nobody."
    folder, scene = tmp_path_factory.mktemp("half-empty"), generate_scene(1)
    write_sequence(generate_scene(0, people=7), folder / "people")
    write_sequence(replace(scene, truth=scene.truth[:1].assign(score=0)), folder / "nobody")
    return folder


@pytest.mark.parametrize("recipe", [{}, THESIS_RECIPE], ids=["streams", "thesis"])
def test_two_processes_compute_the_gradients_of_one(recipe, half_empty, tmp_path, fp32):
    # With a tiny rate the weights stand still, and Adam's first moment is a running sum of the gradients.
    changes = {**recipe, "training.steps": 3, "training.batch": 3, "training.optimiser": "adamw"}
    changes |= {"training.learning_rate": 1e-12, "training.max_gradient": 1e9}
    config, sources = TOY.set({**changes, "training.micro_batch": 1}), read_split(half_empty).train
    people = [len(Clips(sources, config)[step, slot][-1].targets) for step in range(3) for slot in range(3)]
    assert min(people) == 0 and max(people) > 3

    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # the number of threads changes the rounding
    subprocess.run(command(half_empty, tmp_path / "two", changes, processes=2), check=True, env=one_thread)
    subprocess.run(
        command(half_empty, tmp_path / "one", changes | {"training.micro_batch": 1}), check=True, env=one_thread
    )
    one, two = state_in(tmp_path / "one"), state_in(tmp_path / "two")
    gradients = [name for name in one if name.endswith("exp_avg")]
    assert max(one[name].abs().max() for name in gradients) > 0.01
    assert_close({name: two[name] for name in gradients}, {name: one[name] for name in gradients}, atol=1e-5, rtol=1e-3)
    assert_close(under("network.", two), under("network.", one), atol=1e-4, rtol=1e-3)  # the noise model too
    assert json.loads((tmp_path / "two/run.json").read_text())["processes"] == 2


@pytest.mark.parametrize("recipe", [{}, THESIS_RECIPE], ids=["streams", "thesis"])
def test_a_killed_run_ends_like_an_unbroken_one(recipe, scene_folder, tmp_path):
    changes, broken = {**recipe, "training.steps": 24, "training.save_every": 4}, tmp_path / "broken"
    with subprocess.Popen(command(scene_folder, broken, changes)) as process:
        while not (broken / "state.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert 0 < state_in(broken)["steps_done"] < 24

    sources = read_split(scene_folder).train
    resumed, record = train(TOY.set({**changes, "training.workers": 1}), sources, broken)
    unbroken, expected = train(TOY.set(changes), sources, tmp_path / "unbroken")
    assert_close(resumed.state_dict(), unbroken.state_dict(), atol=0, rtol=0)
    assert record.losses == expected.losses


def test_a_loss_that_is_not_finite_names_its_sample(sources):
    trainer = Trainer(Network(TOY), Team())
    trainer.network.decoder.classify[0].bias.data.fill_(torch.nan)
    with pytest.raises(InputError, match=r"not finite in step 1, on .*, frame \d+"):
        trainer.backward([Clips(sources, TOY)[0, slot] for slot in trainer.tracks])


def test_epochs_and_validation(sources, tmp_path):
    config = TOY.set({"training.epochs": 0.01, "training.batch": 2, "training.validate_every": 3})
    _, record = train(config, sources, tmp_path, validate=lambda network: {"HOTA": 1.0})
    assert [row["step"] for row in record.validation] == [3, 6, 8]  # 1,600 frames


@pytest.mark.slow
def test_two_classes_are_told_apart(tmp_path):
    "Training takes its classes from the labels. Here the tall figures are class 3."
    from mqsmot import Tracker
    from mqsmot.cli import main

    for seed in range(12):
        scene = generate_scene(seed)
        tall = scene.truth.groupby("id")["height"].transform("median") > 42
        write_sequence(replace(scene, truth=scene.truth.assign(**{"class": 1 + 2 * tall})), tmp_path / f"data/{seed}")
    main(["train", str(tmp_path / "data"), "--out", str(tmp_path / "run"), "--preset", "toy"])

    tracker = Tracker.from_pretrained(tmp_path / "run")
    heights = {1: [], 3: []}
    for seed in range(100, 106):
        tracker.reset()
        for tracks in (tracker.update(*frame) for frame in generate_scene(seed).frames()):
            for label, box in zip(tracks.labels, tracks.boxes, strict=True):
                heights[label].append(box[3] - box[1])
    assert torch.tensor(heights[1]).median() + 5 < torch.tensor(heights[3]).median()


@pytest.mark.slow
def test_the_thesis_preset_takes_steps_on_real_frames(data_root, tmp_path):
    from mqsmot.presets import THESIS

    config = THESIS.set(
        {"training.detector": "random", "training.steps": 2, "training.batch": 1, "training.workers": 0}
    )
    sources = [Source(read_split(data_root / "MOT17", half="train").train[0].sequences, weight=1)]
    network, record = train(config, sources, tmp_path)
    assert set(record.losses[-1]) == {"step", "class", "box", "denoising", "proposals", "prediction"}
    assert all(weight.isfinite().all() for weight in network.parameters())
    assert network.decoder.locate[0].layers[-1].weight.any()  # it starts at zero


def test_cached_features_train_like_fresh_ones(sources, tmp_path, monkeypatch, fp32):
    frozen = {"training.frozen_features": True, "training.steps": 4, "training.snapshots": 1, "training.averaging": 0}
    config = TOY.set({**frozen, "clips.style": "whole", "training.optimiser": "adamw"})
    _, cached = train(config, sources, tmp_path / "cached", cache=FeatureCache(tmp_path / "features"))
    monkeypatch.setattr("mqsmot.training.loop.is_cacheable", lambda _: False)
    _, fresh = train(config, sources, tmp_path / "fresh")
    assert list(tmp_path.glob("features/*")) and cached.losses[0] == pytest.approx(fresh.losses[0], rel=1e-2)

    midway, final = (load_network(tmp_path / "cached" / name) for name in ("snapshot-1.safetensors", ""))
    assert all(map(torch.equal, midway.neck.parameters(), final.neck.parameters(), strict=True))
    assert not all(map(torch.equal, midway.decoder.parameters(), final.decoder.parameters(), strict=True))
