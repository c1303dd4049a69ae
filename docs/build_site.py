"""Lay out the manual, the results, the notebooks and the slides in `_proc/`, where Quarto makes a site of them.

nbdev's own builder hides the exported cells, which here are the lesson. So only its directives are taken out.
"""

import re
import shutil
from pathlib import Path
from typing import Any

import yaml
from fastcore.nbio import write_nb
from nbdev.process import NBProcessor
from nbdev.processors import populate_language, strip_ansi
from pages import INDEX, ROOT, prose, reading_path, relink, sections
from slides import FOLDER, classes, deck

PAGES = ["CHANGELOG.md", "docs/*.md", "mqsmot/assets/*.md", "results/README.md", "results/*/*.md"]
FILES = ["docs/*.jpg", "docs/*.svg", "docs/*.scss", "results/*.toml", "results/figures/*.png"]
NOTEBOOKS = sorted(path for path in ROOT.glob("nbs/**/*.ipynb") if path != INDEX and path.parent.name[0] != ".")


def on_site(path: Path) -> Path:
    "Quarto passes over files named README, and wants its front page at the top."
    if path == INDEX:
        return ROOT / "index.md"
    return path.with_name("index.md") if path.name == "README.md" else path


def name(path: Path) -> str:
    return on_site(path).relative_to(ROOT).as_posix()


def adapt(markdown: str, page: Path) -> str:
    "Mend the links of a `page`, and write its equations' numbers out: Pandoc's MathML drops or refuses a `\\tag`."
    numbered = re.sub(r"\\tag\{(.*?)\}", r"\\qquad\\text{(\1)}", markdown)
    return relink(numbered, page, on_site(page).parent, on_site)


def name_equations(markdown: str, notebook: Path) -> str:
    "Put each section's equations into its heading, so that a search ranks it above the pages that only cite them."
    for heading, text in sections(notebook).items():
        if numbers := re.findall(r"\\tag\{([\d.]+)\}", text):
            label = ", ".join(f"Eq. {number}" for number in numbers)
            anchor = re.sub(r"[^\w.-]", "", heading.lower().replace(" ", "-"))  # as Pandoc would, without the label
            markdown = markdown.replace(f"## {heading}\n", f"## {heading} [{label}]{{.equations}} {{#{anchor}}}\n")
    return markdown


def sidebar(entries: list[Any]) -> list[Any]:
    "The `entries` of site.yml, with the reading path and the slides filled in, and the folders written out."
    steps = [(number, lesson) for number, step in enumerate(reading_path(), 1) for lesson in step]
    titles = {lesson: prose(lesson).partition("\n")[0].removeprefix("# ") for _, lesson in steps}
    filled = []
    for entry in entries:
        if entry == "the reading path":
            filled += [{"text": f"{number}. {titles[lesson]}", "href": name(lesson)} for number, lesson in steps]
        elif entry == "the slides":
            filled += [
                {"text": f"Slides, class {n}", "href": f"slides/class-{n}.md"} for n, _ in enumerate(classes(), 1)
            ]
        elif isinstance(entry, str) and entry.endswith("/"):  # a page that is listed twice would unfold both places
            filled += [name(path) for path in NOTEBOOKS if path.parent == ROOT / entry and path not in titles]
        elif isinstance(entry, dict) and "contents" in entry:
            filled.append(entry | {"contents": sidebar(entry["contents"])})
        else:
            filled.append(entry)
    return filled


def lay_out(stage: Path) -> None:
    "Fill the folder `stage` with a Quarto project."

    def staged(path: Path) -> Path:
        (stage / name(path)).parent.mkdir(parents=True, exist_ok=True)
        return stage / name(path)

    def write(page: Path, text: str) -> None:
        staged(page).write_text(adapt(text, page), encoding="utf-8")

    for file in (path for pattern in FILES for path in ROOT.glob(pattern)):
        shutil.copy(file, staged(file))
    for page in [INDEX, *(path for pattern in PAGES for path in ROOT.glob(pattern))]:
        write(page, prose(page))
    for number, (title, timetable) in enumerate(classes().items(), 1):
        write(FOLDER / f"class-{number}.md", deck(title, timetable))
    for notebook in NOTEBOOKS:
        processor = NBProcessor(notebook, [populate_language, strip_ansi], rm_directives=True)
        processor.process()
        processor.nb.cells = [cell for cell in processor.nb.cells if cell.source.strip()]
        for cell in processor.nb.cells:
            if cell.cell_type == "markdown":
                cell.source = adapt(name_equations(cell.source, notebook), notebook)
        write_nb(processor.nb, staged(notebook))
    for folder in {notebook.parent for notebook in NOTEBOOKS}:
        listing = "{contents: '*.ipynb', type: table, fields: [filename, title], sort: filename}"
        write(folder / "index.md", f"---\ntitle: {folder.name}\nlisting: {listing}\nsearch: false\n---\n")
    site = yaml.safe_load((ROOT / "docs/site.yml").read_text(encoding="utf-8"))
    site["website"]["sidebar"]["contents"] = sidebar(site["website"]["sidebar"]["contents"])
    (stage / "_quarto.yml").write_text(yaml.safe_dump(site, sort_keys=False), encoding="utf-8")


if __name__ == "__main__":
    for folder in "_proc", "_docs":
        shutil.rmtree(ROOT / folder, ignore_errors=True)
    lay_out(ROOT / "_proc")
