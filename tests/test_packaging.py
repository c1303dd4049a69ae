"""Installed away from the checkout, the command still finds its weights and its clip."""

import os
import shutil
import subprocess
import sys
import venv
from configparser import ConfigParser
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from mqsmot.data.labels import read_mot

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.slow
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


def test_a_script_beside_a_clone_named_mqsmot(tmp_path):
    clone = tmp_path / "mqsmot"
    for name in "mqsmot", "nbs/experiments":
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("assets", "__pycache__"))
    for name in "setup.py", "settings.ini", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, clone)
    venv.create(tmp_path / "env")
    alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    python("-c", "import setuptools.build_meta as backend; backend.build_editable('..')", cwd=clone, env=alone)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), next(tmp_path.glob("env/lib/*/site-packages")), "zip")
    (tmp_path / "script.py").write_text("import mqsmot; print(mqsmot.__file__)")
    found = subprocess.check_output([tmp_path / "env/bin/python", tmp_path / "script.py"], env=alone, text=True)
    assert found.strip() == str(clone / "mqsmot/__init__.py")


def test_the_constraints_pin_every_requirement():
    "If this fails, run `make constraints`."
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    pins = [Requirement(line) for line in lines]  # which no option or path would pass for
    assert all(not pin.url and str(pin.specifier).startswith("==") and "+" not in str(pin.specifier) for pin in pins)
    versions = {canonicalize_name(pin.name): str(pin.specifier).removeprefix("==") for pin in pins}
    (settings := ConfigParser()).read(ROOT / "settings.ini")
    wanted = " ".join(value for key, value in settings["DEFAULT"].items() if key.endswith("requirements"))
    for requirement in map(Requirement, [*wanted.split(), "setuptools>=77"]):
        assert versions[canonicalize_name(requirement.name)] in requirement.specifier
