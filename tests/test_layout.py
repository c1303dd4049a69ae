"""The shape of the code: imports run one way, and each seam is as narrow as the manual says."""

import ast
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from test_operator import run_python

ROOT = Path(__file__).parents[1]
LAYERS = ["", "backends", "data", "motion", "model", "model.variants", "model.published", "tracking", "training"]
LAYERS += ["evaluation", "lab", "measurements"]
ENTRANCES = {"cli", "__init__", "__main__", "_modidx"}
# `Network(config)` finds its own parts. This is the only import that points the other way.
ASSEMBLY = ("model.network", "model.variants.assembly")


def sources():
    for path in (ROOT / "mqsmot").rglob("*.py"):
        yield ".".join(path.relative_to(ROOT / "mqsmot").with_suffix("").parts), path.read_text(encoding="utf-8")


def imports(module, source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module:
            if node.level:
                yield ".".join([*module.split(".")[: -node.level], node.module])
            elif node.module.startswith("mqsmot."):
                yield node.module.removeprefix("mqsmot.")


def test_imports_run_one_way():
    def layer(module):
        return LAYERS.index(module.rpartition(".")[0])

    edges = {(module, other) for module, source in sources() for other in imports(module, source)}
    assert {edge for edge in edges if edge[0] not in ENTRANCES and layer(edge[0]) < layer(edge[1])} == {ASSEMBLY}


def test_each_notebook_has_a_number_of_its_own():
    notebooks = [path for path in ROOT.glob("nbs/**/[0-9]*.ipynb") if not path.parent.name.startswith(".")]
    counts = Counter((path.parent, path.name.partition("_")[0]) for path in notebooks)
    assert [place for place, count in counts.items() if count > 1] == []


@pytest.mark.parametrize(
    ("test", "home"),
    [
        (r"""[=!]= ["']tpm["']|isinstance\([^)]*(KalmanFilter|TrajectoryPredictor)""", "motion."),
        (r"\.geometry [=!]=|(config|model)\.geometry\b(?!\"| import)", ASSEMBLY[1]),
    ],
    ids=["motion model", "geometry"],
)
def test_only_one_place_asks_which(test, home):
    asking = [module for module, source in sources() if re.search(test, source) and module != "_modidx"]
    describing = "lab.laboratory"  # names a run's settings under its table
    assert [module for module in asking if not module.startswith((home, describing))] == []


NEW_TRUNK = """
class WideTrunk(Trunk):
    channels = (8, 8, 8)

    def __init__(self):
        super().__init__()
        self.patches = nn.ModuleList(nn.Conv2d(3, 8, stride, stride) for stride in (8, 16, 32))

    def forward(self, images):
        return [patches(normalise(images)) for patches in self.patches]

TRUNKS["wide"] = WideTrunk
"""
NEW_MOTION = """
import torch
from .base import Forecast

class Drift(StayInPlace):
    def __init__(self):
        super().__init__()
        self.step = torch.nn.Parameter(torch.zeros(4))

    def forecast(self, state):
        return Forecast(state + self.step, torch.zeros_like(state[:, :2]))

    def loss(self, boxes, truth):
        return (boxes - truth).abs().sum(-1)

MOTION_MODELS["drift"] = lambda config: Drift()
"""
NEW_FIELD = [
    ("    motion: Tensor ", "    sightings: Tensor\n    motion: Tensor "),
    ("model.start(boxes, scores)", "torch.ones_like(scores), model.start(boxes, scores)"),
    ("unseen=unseen", "unseen=unseen, sightings=self.sightings + 1"),
]
TRY_THEM = """
import shutil, sys
from pathlib import Path
import test_stored
from mqsmot import Tracker
from mqsmot.data.scenes import generate_scene
from mqsmot.presets import TOY
from mqsmot.training.loop import train

changes = {"model.trunk": "wide", "motion.model": "drift", "training.steps": 3, "motion.decoder_loss": False}
network, record = train(TOY.set(changes), test_stored.sources(), Path("new"))
assert type(network.trunk).__name__ == "WideTrunk" and record.losses[-1]["prediction"] > 0 and network.motion.step.any()

tracker = Tracker.from_pretrained("new", detect=0, keep=0)
for frame in generate_scene(0, frames=3).frames():
    tracker.update(*frame)
assert tracker.state.sightings.max() == 3

test_stored.resumed(shutil.copytree(test_stored.STORED / "lite", Path("old")))  # whose tracks lack the field
"""


def test_the_seams(tmp_path, monkeypatch):
    "A trunk and a learned motion model each touch their own file and the configuration; a field touches one file."
    package = shutil.copytree(ROOT / "mqsmot", tmp_path / "mqsmot")

    def edit(module, *replacements, more=""):
        text = (package / module).read_text(encoding="utf-8")
        for old, new in replacements:
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        (package / module).write_text(text + more, encoding="utf-8")

    edit(
        "config.py",
        ('trunk: Literal["toy"', 'trunk: Literal["wide", "toy"'),
        ('Literal["tpm"', 'Literal["drift", "tpm"'),
    )
    edit("model/variants/trunks.py", more=NEW_TRUNK)
    edit("motion/models.py", more=NEW_MOTION)
    edit("model/tracks.py", *NEW_FIELD)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    run_python(TRY_THEM, cwd=tmp_path)
