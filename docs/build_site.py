"""Lay out the manual, the results and the notebooks in `_proc/`, where Quarto makes a site of them.

nbdev's own builder hides the exported cells, which here are the lesson. So only its directives are taken out.
"""

import shutil
from pathlib import Path

from fastcore.nbio import write_nb
from nbdev.process import NBProcessor
from nbdev.processors import populate_language, strip_ansi

ROOT = Path(__file__).parents[1]
STAGE = ROOT / "_proc"
PAGES = ["CHANGELOG.md", "docs/*.md", "docs/*.jpg", "mqsmot/assets/*.md", "results/README.md", "results/*.toml"]
PAGES += ["results/tables/*.md", "results/figures/*.png"]


def staged(path: Path) -> Path:
    target = STAGE / path.relative_to(ROOT)
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


shutil.rmtree(STAGE, ignore_errors=True)
for page in (path for pattern in PAGES for path in ROOT.glob(pattern)):
    shutil.copy(page, staged(page))
(STAGE / "results/README.md").rename(STAGE / "results/index.md")  # Quarto passes over files named README
(STAGE / "index.md").write_bytes((ROOT / "README.md").read_bytes())
for page in STAGE.rglob("*.md"):
    page.write_bytes(page.read_bytes().replace(b"results/README.md", b"results/index.md"))
for notebook in [*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/[!.]*/*.ipynb")]:
    processor = NBProcessor(notebook, [populate_language, strip_ansi], rm_directives=True)
    processor.process()
    processor.nb.cells = [cell for cell in processor.nb.cells if cell.source.strip()]
    write_nb(processor.nb, staged(notebook))
for folder in {path.parent for path in STAGE.glob("nbs/**/*.ipynb")}:
    listing = "{contents: '*.ipynb', type: table, fields: [filename, title], sort: filename}"
    (folder / "index.md").write_text(f"---\ntitle: {folder.name}\nlisting: {listing}\n---\n")
shutil.copy(ROOT / "docs/site.yml", STAGE / "_quarto.yml")
