"""The front page, the reading path, the map from the two texts, the course, and the site that is made of them."""

import re
import sys
from configparser import ConfigParser
from importlib.metadata import packages_distributions

import nbformat
import pytest
import yaml
from build_site import NOTEBOOKS, lay_out, name
from pages import COURSE, INDEX, ROOT, prose, reading_path, targets
from readme import readme
from slides import classes, lesson

PATH = [notebook for step in reading_path() for notebook in step]
GUIDES = sorted(ROOT.glob("nbs/guides/*.ipynb"))
PROVIDERS = packages_distributions()


def test_the_readme_is_current():
    assert (ROOT / "README.md").read_text(encoding="utf-8") == readme(), "edit nbs/index.ipynb, and run `make export`"


def test_the_front_page_names_every_guide_and_page():
    pages = {*GUIDES, *ROOT.glob("docs/*.md")}
    assert pages - set(targets(prose(INDEX), INDEX)) == set()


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
