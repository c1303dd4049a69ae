"""Hands the metadata in settings.ini to setuptools."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

setup(
    name=settings["lib_name"],
    **{key: settings[key] for key in ("version", "description", "author", "license", "keywords")},
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=f">={settings['min_python']}",
    packages=[*find_packages(include=["mqsmot*"]), "mqsmot.experiments"],
    package_dir={"mqsmot.experiments": "nbs/experiments"},
    package_data={"mqsmot": settings["package_data"].split(), "mqsmot.experiments": ["*.ipynb"]},
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in ("onnx", "peers", "dev")},
    entry_points={"console_scripts": settings["console_scripts"].split()},
    # An editable install goes on sys.path. With the default import hook, a script beside a clone named mqsmot would
    # import the clone's root folder in place of the package.
    options={"editable_wheel": {"mode": "compat"}},
)
