"""Published detectors, loaded by us, compute what `transformers` computes."""

from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from mqsmot.evaluation.peers import deformable_detr
from mqsmot.files import InputError
from mqsmot.model.network import Network
from mqsmot.model.published.detectors import load_detector
from mqsmot.model.trunk import normalise
from mqsmot.presets import THESIS, TOY
from mqsmot.training.loop import train

SMALL = THESIS.set({"model.encoder_layers": 2, "model.decoder_layers": 3, "model.feedforward": 64, "model.queries": 20})
VARIANTS = {
    "plain": SMALL.set({"model.base": "deformable", "model.refine": False}),
    "box refinement": SMALL.set({"model.base": "deformable"}),
    "two-stage": SMALL.set({"model.base": "two_stage"}),
}


def published(config, folder):
    "A `transformers` detector saved in `folder`. No weight keeps a neutral value, which would hide a misplaced one."
    torch.manual_seed(0)
    model = deformable_detr(config.model, classes=91).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if "backbone" in name and tensor.ndim == 4:
                tensor.normal_(std=tensor[0].numel() ** -0.5)
            else:
                tensor.add_(0.03 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
@torch.no_grad()
def test_outputs_match_transformers(config, tmp_path):
    theirs, network = published(config, tmp_path), Network(config).eval()
    report = load_detector(network, str(tmp_path))
    assert not report.unused and {name.split(".")[0] for name in report.fresh} <= {
        *("motion", "history_noise", "denoising_content")
    }

    images = torch.randint(256, (1, 3, 150, 203), dtype=torch.uint8)
    expected, features = theirs(normalise(images)), network.encode(images)
    (found,) = network.answer(network.base(features)[0], features)
    assert expected.pred_boxes.std(1).min() > 1e-3
    for ours, reference in (
        (features.memory, expected.encoder_last_hidden_state),
        (found.logits[:, -1, 0], expected.logits[0, :, 1]),
        (found.boxes[:, -1], expected.pred_boxes[0]),
    ):
        print(f"largest difference {(ours - reference).abs().max():.1e}")
        assert_close(ours, reference, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detector")
    published(VARIANTS["two-stage"], folder)
    return folder / "model.safetensors"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.update(stray=torch.ones(1)), "no place for its tensor stray"),
        (lambda tensors: tensors.pop("model.pos_trans.bias"), "no weights for base.embed.bias"),
        (lambda tensors: tensors.update({"model.pos_trans.bias": torch.ones(3)}), r"pos_trans.bias has shape \[3\]"),
    ],
)
def test_a_key_without_a_place_is_refused_and_nothing_is_loaded(damage, message, detector, tmp_path):
    tensors, network = load_file(detector), Network(VARIANTS["two-stage"])
    damage(tensors)
    save_file(tensors, tmp_path / "damaged.safetensors")
    before = network.encoder.level_marks.clone()
    with pytest.raises(InputError, match=message):
        load_detector(network, str(tmp_path / "damaged.safetensors"))
    assert network.encoder.level_marks.equal(before)


def test_a_pickle_may_hold_arguments_but_no_code(detector, tmp_path):
    network = Network(VARIANTS["two-stage"])
    torch.save({"model": load_file(detector), "args": Namespace(lr=1)}, tmp_path / "fine.pth")
    assert "the class heads are the person row of 91" in str(load_detector(network, str(tmp_path / "fine.pth")))
    torch.save({"model": load_file(detector), "args": TOY}, tmp_path / "objects.pth")
    with pytest.raises(InputError, match="holds more than"):
        load_detector(network, str(tmp_path / "objects.pth"))


def test_training_starts_from_the_detector(detector, sources, tmp_path):
    changes = {"training.detector": str(detector), "training.steps": 1, "training.batch": 1, "training.workers": 0}
    network, _ = train(VARIANTS["two-stage"].set({**changes, "clips.long_side": 160}), sources, tmp_path)
    assert_close(network.encoder.level_marks, load_file(detector)["model.level_embed"], atol=1e-3, rtol=0)
