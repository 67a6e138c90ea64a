"""Prints docs/settings.md, from the settings' own types and descriptions."""

import json
from itertools import groupby

from pydantic.fields import FieldInfo

from aios_ray.job.file import dotted, settings_of

INTRODUCTION = """\
# Settings

This page is made by `make docs`, from the settings' definitions.

A job file is YAML or JSON, at a path or a URI. Any setting can be overridden after the file's name, as in
`aios train job.yaml train.workers=4 data.sources.0.fraction=0.5`. Relative paths, in overrides too, start
at the job file's folder. An override of `data.key` or of an amount replaces what the file says in its place,
and `null` gives a setting's default unless it has a meaning of its own. An unknown setting is an error that
names the nearest real one. A job file may have up to 1 MiB, 100,000 values and 32 levels."""


def default_of(name: str, field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if name in ("name", "storage"):  # These depend on the job file and the machine.
        return ""
    value = field.get_default(call_default_factory=True)
    return "" if value is None else f"`{value if isinstance(value, str) else json.dumps(value)}`"


def page() -> str:
    lines = [INTRODUCTION]
    settings = [(place, field) for place, field in settings_of() if field.description]
    sections = list(dict.fromkeys(place[:-1] for place, _ in settings))
    settings.sort(key=lambda setting: sections.index(setting[0][:-1]))
    for section, members in groupby(settings, lambda setting: setting[0][:-1]):
        title = f"`{dotted(section).replace('.0', '[]')}`" if section else "Top level"
        lines += ["", f"## {title}", "", "| setting | default | meaning |", "| --- | --- | --- |"]
        for place, field in members:
            meaning = " ".join(str(field.description).split()).replace("|", "\\|")
            lines.append(f"| `{place[-1]}` | {default_of(dotted(place), field)} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
