"""Write README.md from the front page, nbs/index.ipynb."""

from pages import INDEX, ROOT, prose, relink

NOTICE = "<!-- `make export` writes this file from nbs/index.ipynb. Edit that notebook: changes made here are lost. -->"


def readme() -> str:
    return f"{NOTICE}\n\n{relink(prose(INDEX), INDEX, ROOT)}\n"


if __name__ == "__main__":
    (ROOT / "README.md").write_text(readme(), encoding="utf-8")
