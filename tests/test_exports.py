"""The package is what the notebooks export, and the notebooks stay small."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOTEBOOKS = [path for path in ROOT.glob("nbs/**/*.ipynb") if not path.parent.name.startswith(".")]


def modules(root):
    return {str(path.relative_to(root)): path.read_text(encoding="utf-8") for path in root.glob("mqsmot/**/*.py")}


def test_exports_match_the_notebooks(tmp_path):
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    exported, committed = modules(tmp_path), modules(ROOT)
    stale = sorted(name for name in exported.keys() | committed.keys() if exported.get(name) != committed.get(name))
    assert not stale, "run `make export`"


def test_notebooks_are_small():
    assert [path.name for path in NOTEBOOKS if path.stat().st_size > 300_000] == []


def test_the_page_of_settings_is_current():
    page = subprocess.check_output([sys.executable, ROOT / "docs/settings_page.py"], text=True)
    assert (ROOT / "docs/configuration.md").read_text(encoding="utf-8") == page, "run `make export`"


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "results/README.md", *ROOT.glob("mqsmot/assets/*.md")]
    texts = {page: page.read_text(encoding="utf-8") for page in pages}
    for notebook in NOTEBOOKS:
        cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
        texts[notebook] = "".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    links = [(page, link) for page, text in texts.items() for link in re.findall(r"\]\((?!http)([\w./-]+)[#)]", text)]
    assert len(links) > 100 and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
