"""Reading the notebooks and the manual as Markdown, for the README, the site, the slides and their tests."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INDEX, COURSE = ROOT / "nbs/index.ipynb", ROOT / "docs/course.md"
LINK = re.compile(r"(?<=\]\()(?!http)[\w./-]+(?=[#)])")  # the file that a Markdown link leads to


def prose(page: Path) -> str:
    "The text of a Markdown file, or the Markdown cells of a notebook."
    text = page.read_text(encoding="utf-8")
    if page.suffix != ".ipynb":
        return text
    return "\n\n".join("".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown")


def sections(page: Path) -> dict[str, str]:
    "The text under each second-level heading."
    parts = re.split(r"^## (.*)\n", prose(page), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def targets(text: str, page: Path) -> list[Path]:
    "The files to which `text`, a part of `page`, links."
    return [(page.parent / link).resolve() for link in LINK.findall(text)]


def relink(text: str, page: Path, folder: Path, moved: Callable[[Path], Path] = Path) -> str:
    "`text` from `page` with links that work from `folder`, and that follow the files which have `moved`."
    return LINK.sub(
        lambda link: Path(os.path.relpath(moved((page.parent / link[0]).resolve()), folder)).as_posix(), text
    )


def reading_path() -> list[list[Path]]:
    "The lessons of each step, as the front page lists them."
    steps = re.findall(r"^\d+\. .*", sections(INDEX)["The reading path"], re.MULTILINE)
    return [targets(step, INDEX) for step in steps]
