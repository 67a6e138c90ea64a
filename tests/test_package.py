"""What somebody gets who installs the package and has no checkout."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [lines for name, lines in PROJECT["optional-dependencies"].items() if name != "dev"]
REQUIREMENTS = [Requirement(line) for lines in (PROJECT["dependencies"], *EXTRAS) for line in lines]
FILES = [
    file for file in (ROOT / "aios_ray").rglob("*") if file.is_file() and file.parent.name != "__pycache__"
]


def test_the_wheel_holds_every_file_of_the_package_and_no_other(tmp_path):
    command = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    inside = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert inside == {file.relative_to(ROOT).as_posix() for file in FILES}
    assert {
        "aios_ray/py.typed",
        "aios_ray/runs/reporting/report.html.jinja",
        "aios_ray/tokenization/templates/registry.py",
    } <= inside


def test_every_import_is_a_declared_dependency():
    imported = set()
    for file in (file for file in FILES if file.suffix == ".py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = (
                    [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
                )
                imported |= {module.partition(".")[0] for module in modules}
    # `compression` is in the standard library from 3.14, and pydantic pins its own core.
    imported -= {*sys.stdlib_module_names, "aios_ray", "compression", "pydantic_core"}
    owners = {**packages_distributions(), "mlflow": ["mlflow-skinny"]}
    declared = {canonicalize_name(requirement.name) for requirement in REQUIREMENTS}
    for name in imported:
        assert declared & set(map(canonicalize_name, owners.get(name, [name]))), name


def test_every_dependency_has_a_lower_bound():
    unbounded = [line.name for line in REQUIREMENTS if not re.search("[>=]=", str(line.specifier))]
    assert unbounded == []
