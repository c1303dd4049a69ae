"""Installed away from the checkout, the command still finds its weights and its clip."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mqsmot.data.labels import read_mot

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_track_after_installing(origin, tmp_path):
    if origin == "wheel":
        python("-m", "build", "--outdir", tmp_path, ROOT)  # by way of a source archive
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+{ROOT.as_uri()}"
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, requirement)

    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    clip = Path(python("-c", "from mqsmot.data.demo import DEMO_CLIP; print(DEMO_CLIP)", **elsewhere).strip())
    assert clip.is_relative_to(site) and (site / "mqsmot/py.typed").exists()
    python(site / "bin/mqsmot", "reproduce", "table-4.3", **elsewhere)
    assert (tmp_path / "results/tables/table-4.3.tex").exists()
    python(site / "bin/mqsmot", "track", clip, "--out", "out", "--half", "val", **elsewhere)
    assert len(read_mot(tmp_path / "out/demo.txt")) > 4 * 49
