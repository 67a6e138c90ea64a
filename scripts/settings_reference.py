"""Prints docs/settings.md, from the settings' own types and descriptions."""

from itertools import groupby

from pydantic.fields import FieldInfo

from aios_ray.job.file import as_text, dotted, settings_of

INTRODUCTION = """\
# Settings

Every setting of a [job file](job-files.md). `make docs` writes this page from the settings' definitions."""


def default_of(name: str, field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if name in ("name", "storage"):  # These depend on the job file and the machine.
        return ""
    value = field.get_default(call_default_factory=True)
    return "" if value is None else f"`{as_text(value)}`"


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
