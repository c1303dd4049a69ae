"""Slides from the lessons. Nothing is written twice: every word and picture on them is a notebook's.

Each equation gets a slide with the paragraph that leads to it, and each picture one with the paragraph that names its
colours. A section of nothing but prose shows its opening. All the prose is in the speaker's notes.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import nbformat
from pages import COURSE, ROOT, relink, sections, targets

FOLDER = ROOT / "slides"
MOST_WORDS = 100  # on a slide
COLOURS = re.compile(r"\b(orange|blue|green|red|purple|grey|white|black|colou?r(s|ed)?|dashed|dots?)\b", re.IGNORECASE)
HEADER = """---
title: "{title}"
search: false
format:
  revealjs:
    width: 1280
    height: 720
    margin: 0.06
    slide-number: true
    html-math-method: mathml
    theme: [default, ../docs/site.scss, ../docs/slides.scss]
---"""


def classes() -> dict[str, str]:
    "The title of each class of the course, and its timetable."
    plans = {title: text for title, text in sections(COURSE).items() if title.startswith("Class")}
    return {title: "".join(re.findall(r"^\|.*\n", text, re.MULTILINE)) for title, text in plans.items()}


def _slide(heading: str, body: str, notes: str) -> str:
    return f"## {heading}\n\n{body}\n\n::: notes\n{notes}\n:::"


def _paragraphs(markdown: str) -> list[str]:
    return re.findall(r"\$\$.+?\$\$|\S.*?(?=\n\n|\n\$\$|\Z)", markdown, re.DOTALL)


def _pictures(cell: nbformat.NotebookNode) -> list[str]:
    shown = [item for output in cell.outputs for item in output.get("data", {}).items()]
    return [
        f"![](data:{kind};base64,{''.join(data.split())}){{fig-align=center}}"
        for kind, data in shown
        if kind.startswith("image/")
    ]


def _sections(notebook: Path) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    "Each heading, with the blocks below it. A block is a text, an equation, a picture or code."
    heading, blocks = "", []
    for cell in nbformat.read(notebook, 4).cells:
        if cell.cell_type == "code":
            blocks += [("picture", picture) for picture in _pictures(cell)] or [("code", "")]
        elif cell.cell_type == "markdown":
            for paragraph in _paragraphs(relink(cell.source, notebook, FOLDER)):
                if paragraph.startswith("#"):
                    yield heading, blocks
                    heading, blocks = paragraph.lstrip("# "), []
                elif not re.search(r"(Previous|Next): \[", paragraph):  # a deck has its own order
                    blocks.append(({"$$": "equation", "![": "picture"}.get(paragraph[:2], "text"), paragraph))
    yield heading, blocks


def _fits(*paragraphs: str) -> bool:
    return sum(len(paragraph.replace("|", "").split()) for paragraph in paragraphs) <= MOST_WORDS


def _slides_of(heading: str, blocks: list[tuple[str, str]]) -> Iterator[str]:
    texts = [text for kind, text in blocks if kind == "text"]
    notes = "\n\n".join(texts)
    if texts and len(texts) == len(blocks):
        count = max(1, sum(_fits(*texts[: end + 1]) for end in range(len(texts))))
        count += texts[count - 1].endswith(":")  # what it announces
        yield _slide(heading, "\n\n".join(texts[:count]), notes)
    blocks = [block for block in blocks if block[0] != "code"]
    prose = ["", *(text if kind == "text" and _fits(text) else "" for kind, text in blocks), ""]
    for before, (kind, text), after in zip(prose, blocks, prose[2:], strict=False):
        if kind == "equation":  # a sentence may go on after it, as in "where x is ..."
            yield _slide(heading, f"{before}\n\n{text}\n\n{after if after[:1].islower() else ''}", notes)
        elif kind == "picture":
            legend = max("", before, after, key=lambda paragraph: len(COLOURS.findall(paragraph)))
            yield _slide(heading, f"{text}\n\n::: legend\n{legend}\n:::", notes)


def lesson(notebook: Path) -> Iterator[str]:
    "The slides of one notebook."
    _, (title, (tagline, *opening)), *rest = _sections(notebook)
    link = f"[The notebook, with the code](../{notebook.relative_to(ROOT).as_posix()})"
    yield f"# {title}\n\n{tagline[1].removeprefix('> ')}\n\n{link}"
    for heading, blocks in [(title, opening), *rest]:
        if heading != "Exercises":
            yield from _slides_of(heading, blocks)


def deck(title: str, timetable: str) -> str:
    "The slides of a class, for Quarto: its timetable, the architecture, and the notebooks that the timetable names."
    slides = [
        f"## Today\n\n{relink(timetable, COURSE, FOLDER)}",
        "## The tracker\n\n![](../docs/architecture.svg){fig-align=center}",
    ]
    slides += [slide for notebook in targets(timetable, COURSE) for slide in lesson(notebook)]
    return "\n\n".join([HEADER.format(title=title), *slides]) + "\n"
