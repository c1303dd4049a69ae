"""The front page, the reading path, the map from the two texts, and what is made of them."""

from pages import ROOT
from readme import readme


def test_the_readme_is_current():
    assert (ROOT / "README.md").read_text(encoding="utf-8") == readme(), "edit nbs/index.ipynb, and run `make export`"
