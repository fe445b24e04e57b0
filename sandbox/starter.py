"""Writing a small working environment package to start from."""

import keyword
import re
from pathlib import Path
from string import Template

from tracelake.core.errors import BadInput
from tracelake.sandbox.registry import environment_names

_PROJECT = """[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"

[project]
name = "$name"
version = "0.1.0"

[project.entry-points."tracelake.environments"]
$name = "$package:Starter"
"""


def write_starter(name: str, folder: Path) -> list[Path]:
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name) or len(name) > 64 or keyword.iskeyword(name):
        raise BadInput(f"{name!r}: a name is up to 64 small letters, digits and hyphens, such as close-port")
    if name in environment_names():
        raise BadInput(f"an environment named {name} is installed already")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder}: it exists, and is not an empty folder")
    # The suffix keeps a name such as `json` from hiding another module.
    package = f"{name.replace('-', '_')}_environment"
    templates = {
        "pyproject.toml": _PROJECT,
        f"{package}/__init__.py": Path(__file__).with_suffix(".template").read_text(),
    }
    for path, template in templates.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(Template(template).substitute(name=name, package=package))
    return [folder / path for path in templates]
