"""The front page, the reading path, the map from the two texts, the course, and the site that is made of them."""

import re
import sys
from configparser import ConfigParser
from importlib.metadata import packages_distributions

import nbformat
import pytest
import yaml
from build_site import NOTEBOOKS, lay_out, name
from pages import COURSE, INDEX, ROOT, prose, reading_path, sections, targets
from readme import readme
from slides import classes, lesson

PATH = [notebook for step in reading_path() for notebook in step]
GUIDES = sorted(ROOT.glob("nbs/guides/*.ipynb"))
MAP = ROOT / "docs/map.md"
PROVIDERS = packages_distributions()


def test_the_readme_is_current():
    assert (ROOT / "README.md").read_text(encoding="utf-8") == readme(), "edit nbs/index.ipynb, and run `make export`"


def test_the_front_page_names_every_guide_and_page():
    pages = {*GUIDES, *ROOT.glob("docs/*.md")}
    assert pages - set(targets(prose(INDEX), INDEX)) == set()


def test_each_lesson_ends_with_links_to_its_neighbours():
    for place, notebook in enumerate(PATH):
        linked = [page for page in targets(prose(notebook).splitlines()[-1], notebook) if page != INDEX]
        assert linked == [*PATH[:place][-1:], *PATH[place + 1 :][:1]], notebook.name


def rows(heading):
    "Each number in a table of the map, with the rest of its row."
    return dict(re.findall(r"^\| (?:§|Eq\. )(\S+) \|(.*)", sections(MAP)[heading], re.MULTILINE))


def numbered(counts):
    "The numbers of the parts of each key."
    return {f"{parent}.{part}".lstrip(".") for parent, count in counts.items() for part in range(1, count + 1)}


def test_the_map_has_every_section_and_equation():
    chapters = {"": 6, "2": 5, "3": 4, "4": 3, "5": 3}
    subsections = {"2.1": 2, "2.2": 1, "2.3": 2, "2.4": 5, "2.5": 4, "3.3": 3, "4.3": 3, "5.2": 7}
    for heading, numbers in {
        "The thesis's sections": {*numbered(chapters | subsections), *"ABCD"},
        "The thesis's equations": numbered({"2": 27, "3": 8}),
        "The paper's sections": numbered({"": 5, "2": 3, "3": 5, "4": 4}),
        "The paper's equations": numbered({"": 5}),
    }.items():
        assert {number for number, row in rows(heading).items() if targets(row, MAP)} == numbers
    assert [page for page in targets(prose(MAP), MAP) if not page.exists()] == []


def test_the_notebook_of_an_equation_names_it_and_writes_it_out():
    for number, row in (rows("The thesis's equations") | rows("The paper's equations")).items():
        text = " ".join(prose(*targets(row, MAP)).split())
        assert re.search(rf"Eq\. {re.escape(number)}(?!\.?\d)", text), f"a search would not find Eq. {number}"
        written = re.escape([number, *re.findall(r"as Meier's Eq\. (\S+)", row)][-1])
        tagged, inline = rf"\\tag\{{(from )?{written}\}}", rf"\$[^$]+=[^$]+\$ \(Eq\. {written}\)"
        assert re.search(f"{tagged}|{inline}", text), f"Eq. {number} is not written out"


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_a_guide_needs_only_what_a_plain_install_brings(guide):
    settings = ConfigParser()
    settings.read(ROOT / "settings.ini", encoding="utf-8")
    required = set(re.findall(r"^\w+", settings["DEFAULT"]["requirements"], re.MULTILINE))
    source = "\n".join(cell.source for cell in nbformat.read(guide, 4).cells)
    imported = {
        "".join(found) for found in re.findall(r"^ *(?:import (\w+)|from (\w+)\S* import )", source, re.MULTILINE)
    }
    for module in imported - {"mqsmot", *sys.stdlib_module_names}:
        assert required & {each.lower() for each in PROVIDERS[module]}, module


def test_the_classes_take_90_minutes_and_follow_the_path():
    timetables = list(classes().values())
    assert [sum(map(int, re.findall(r"^\| (\d+) \|", each, re.MULTILINE))) for each in timetables] == [90, 90, 90]
    assert [notebook for notebook in targets("".join(timetables), COURSE) if notebook in PATH] == PATH


@pytest.mark.parametrize("notebook", PATH, ids=lambda path: path.stem)
def test_the_slides_have_every_equation_and_picture_of_a_lesson(notebook):
    shown = re.sub(r"::: notes.*?:::", "", "\n".join(lesson(notebook)), flags=re.DOTALL)
    equations = re.findall(r"\$\$.+?\$\$", prose(notebook), re.DOTALL)
    assert [equation for equation in equations if equation not in shown] == []
    assert shown.count("(data:image/") == notebook.read_text(encoding="utf-8").count('"image/')


def test_the_sidebar_has_the_path_first_and_every_page_once(tmp_path):
    def pages(entry):
        if isinstance(entry, str):
            return [entry]
        return [entry["href"]] if "href" in entry else [page for each in entry["contents"] for page in pages(each)]

    lay_out(tmp_path)
    listed = pages(yaml.safe_load((tmp_path / "_quarto.yml").read_text(encoding="utf-8"))["website"]["sidebar"])
    assert listed[: 1 + len(PATH)] == ["index.md", *map(name, PATH)]
    assert [page for page in map(name, [*NOTEBOOKS, *ROOT.glob("docs/*.md")]) if listed.count(page) != 1] == []
    assert [page for page in listed if not (tmp_path / page).exists()] == []

    staged = [*tmp_path.rglob("*.md"), *tmp_path.rglob("*.ipynb")]
    assert [(page.name, to) for page in staged for to in targets(prose(page), page) if not to.exists()] == []
    assert "[Eq. 3.2]{.equations}" in prose(tmp_path / "nbs/training/02_denoising.ipynb")
