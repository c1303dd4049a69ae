"""The guides and the experiment notebooks, from top to bottom."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import papermill
import pytest

from mqsmot.lab.records import COMMITTED
from mqsmot.lab.scales import BUDGETS
from mqsmot.lab.tables import catalogue
from mqsmot.lab.verdicts import page_of

ROOT = Path(__file__).parents[1]
GUIDES = sorted(path for path in ROOT.glob("nbs/guides/*.ipynb") if "assignments" not in path.name)


@pytest.mark.parametrize("name", [name for name in catalogue() if name not in BUDGETS["laptop"].passed_over])
def test_an_experiment_shows_what_is_in_results(name):
    "If not, `mqsmot reproduce <name>` writes both again."
    cells = nbformat.read(catalogue()[name].notebook, 4).cells
    shown = [output.data.get("text/markdown") for cell in cells for output in cell.get("outputs", [])]
    page = page_of(name, COMMITTED).read_text(encoding="utf-8")
    assert page.replace("![](", "![](../../results/figures/") in shown


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    "The package as a wheel installs it, with no clone around it."
    folder = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    shutil.unpack_archive(*folder.glob("*.whl"), folder / "site", "zip")
    return folder / "site"


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_a_guide_and_its_solutions(guide, installed, tmp_path, monkeypatch):
    monkeypatch.delenv("MQSMOT_DATA", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(installed))
    # nbclient answers an output widget as a browser would, and then now and again waits for the kernel for ever.
    monkeypatch.setattr("nbclient.NotebookClient.on_comm_open_jupyter_widget", lambda *_: None)
    notebook = nbformat.read(guide, 4)
    solutions = re.findall(r"```python\n(.*?)```", notebook.cells[-1].source, re.DOTALL)
    assert len(solutions) >= 2
    notebook.cells += map(nbformat.v4.new_code_cell, [*solutions, "import mqsmot; print(mqsmot.__file__)"])
    nbformat.write(notebook, tmp_path / guide.name)
    done = papermill.execute_notebook(
        tmp_path / guide.name, None, kernel_name="python3", cwd=tmp_path, progress_bar=False, execution_timeout=1200
    )
    printed = "".join(output.get("text", "") for cell in done.cells for output in cell.get("outputs", []))
    assert str(installed / "mqsmot" / "__init__.py") in printed
    assert re.findall(r".*(?:Deprecation|Future)Warning.*", printed) == []


@pytest.mark.slow
def test_every_experiment_with_a_minimal_budget(tmp_path):
    budget = ["--set", "training.steps=3", "--warm-up", "3", "--seeds", "1", "--frames", "3"]
    command = [sys.executable, "-m", "mqsmot", "reproduce", "all", "--scale", "toy", "--out", tmp_path, *budget]
    subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    for name in catalogue().keys() - BUDGETS["toy"].passed_over:
        page = page_of(name, tmp_path)
        suffixes = (".png", ".pdf") if page.parent.name == "figures" else (".md", ".tex")
        assert all(page.with_suffix(suffix).stat().st_size > 200 for suffix in suffixes)
    for path in tmp_path.glob("tables/*.csv"):
        table = pd.read_csv(path)
        assert {"data", "seeds"} <= set(table) and set(table["scale"]) == {"toy"}
    assert "its table has not been made" not in (tmp_path / "README.md").read_text(encoding="utf-8")
