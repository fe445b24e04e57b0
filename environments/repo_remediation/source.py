"""Writing a feature as Python source, in the style that a project's layout calls for."""

import re
import textwrap
from dataclasses import dataclass
from string import Template

_MODULES = "argparse ast base64 html importlib io json os pickle pickletools pkgutil re shlex sqlite3 subprocess"
_DOTTED_MODULES = ("urllib.parse", "xml.sax.saxutils")


@dataclass(frozen=True)
class Feature:
    action: str
    argument: str
    purpose: str
    body: str

    @property
    def class_name(self) -> str:
        return self.action.title().replace("_", "")

    def function(self, header: str, root: str = "root", user: str = "user", value: str | None = None) -> str:
        """`value` is where the argument comes from, if it is not a parameter."""
        body = Template(self.body).safe_substitute(root=root, user=user, value=self.argument)
        lines = [f'"""{self.purpose}"""', *([f"{self.argument} = {value}"] if value else []), body.strip("\n")]
        return f"{header}:\n" + indented("\n".join(lines))

    def plain_function(self) -> str:
        return self.function(f"def {self.action}(root, user, {self.argument})")


def indented(text: str) -> str:
    return textwrap.indent(text, "    ")


def imports_for(code: str) -> list[str]:
    names = sorted([*_MODULES.split(), *_DOTTED_MODULES, "vendor.common"])
    return [f"import {name}" for name in names if re.search(rf"(?<![\w.]){re.escape(name)}\.\w", code)]


def module(*definitions: str, imports: str = "") -> str:
    """With imports of the standard modules, and of `vendor`, that the definitions use."""
    text = "\n\n\n".join(textwrap.dedent(each).strip("\n") for each in definitions)
    head = "\n\n".join(filter(None, ["\n".join(imports_for(text)), imports]))
    return f"{head}\n\n\n{text}\n" if head else f"{text}\n"
