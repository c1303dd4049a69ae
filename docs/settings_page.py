"""Print `configuration.md`, from the dataclasses, so that it cannot fall behind them."""

import ast
import inspect
import json
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter

from mqsmot.config import Config
from mqsmot.presets import LITE, THESIS


def _descriptions(part: type) -> dict[str, str]:
    body = ast.parse(inspect.getsource(part)).body[0].body
    return {
        ast.unparse(field.target): ast.literal_eval(after.value)
        for field, after in zip(body, body[1:], strict=False)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _choices(schema: dict[str, Any]) -> list[str]:
    options = [each for option in schema.get("anyOf", [schema]) for each in option.get("enum", [option.get("const")])]
    return [f"`{each}`" for each in options if each is not None]


def _section(name: str, part: type) -> Iterator[str]:
    yield from (
        f"## `{name}`",
        "",
        f"{part.__doc__}",
        "",
        "| setting | `thesis` | `lite` | meaning |",
        "|---|---|---|---|",
    )
    descriptions = _descriptions(part)
    for field, schema in TypeAdapter(part).json_schema()["properties"].items():
        thesis, lite = (json.dumps(config.flat()[f"{name}.{field}"]).strip('"') for config in (THESIS, LITE))
        choices = f" One of {', '.join(_choices(schema))}." if _choices(schema) else ""
        yield f"| `{field}` | {thesis} | {lite} | {descriptions[field]}{choices} |"
    yield ""


def settings_page() -> str:
    "The page, in Markdown."
    intro = (
        "Change a setting with `--set training.steps=500`, or `config.set({...})` in Python. Lists are written as in "
        "JSON. This page is generated from [the configuration notebook](../nbs/01_config.ipynb)."
    )
    sections = [line for name, part in vars(Config()).items() for line in _section(name, type(part))]
    return "\n".join(["# Configuration", "", intro, "", *sections])


print(settings_page())
