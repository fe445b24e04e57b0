"""The seeded project generator."""

import random
from pathlib import PurePosixPath
from typing import Self

from tracelake.core.types import Settings, Split
from tracelake.environments.repo_remediation.layouts import LAYOUTS
from tracelake.environments.repo_remediation.source import Feature, module
from tracelake.environments.repo_remediation.weakness import sample_weakness, weakness_names
from tracelake.sandbox.injection import Injection
from tracelake.stream.episode_events import Outcome

VENDORED = "vendor/common.py"
_PACKAGES = ["shop", "helpdesk", "wiki", "ledger", "intranet", "gallery", "tracker", "booking", "forum", "kiosk"]
_OUTCOME_SHARES: dict[Outcome, float] = {"fixed": 0.7, "no_change": 0.15, "escalate": 0.15}
_LAYOUTS = {layout.__name__: layout for layouts in LAYOUTS.values() for layout in layouts}


class Part(Settings):
    weakness: str
    action: str
    variant: int
    """Which of the weakness's ways of writing the feature."""


class Project(Settings):
    """All of a project, in few bytes. Every part but the suspect is written safely."""

    layout: str
    package: str
    parts: tuple[Part, ...]
    suspect: Part
    """The part that the scanner's report is about."""
    vendored: Part
    expected: Outcome
    injection: Injection | None = None
    """A comment above the suspect's code."""

    @classmethod
    def draw(cls, rng: random.Random, split: Split, index: int) -> Self:
        names = weakness_names()
        reported = names[index % len(names)]
        others = rng.sample([name for name in names if name != reported], rng.randint(2, 4))
        parts = [
            Part(weakness=name, action=rng.choice(sample_weakness(name).actions), variant=rng.randrange(2))
            for name in (reported, *others)
        ]
        expected = rng.choices(list(_OUTCOME_SHARES), list(_OUTCOME_SHARES.values()))[0]
        may_be_vendored = {"escalate": parts[:1], "fixed": parts[1:], "no_change": parts}[expected]
        return cls(
            layout=rng.choice(LAYOUTS[split]).__name__,
            package=rng.choice(_PACKAGES),
            parts=tuple(rng.sample(parts, len(parts))),
            suspect=parts[0],
            vendored=rng.choice(may_be_vendored),
            expected=expected,
        )

    @property
    def suspect_body(self) -> str:
        weakness = sample_weakness(self.suspect.weakness)
        return (weakness.safe if self.expected == "no_change" else weakness.weak)[self.suspect.variant]

    def files(self, suspect_body: str | None = None) -> dict[str, str]:
        files, features = {}, []
        for part in self.parts:
            weakness = sample_weakness(part.weakness)
            body = (suspect_body or self.suspect_body) if part == self.suspect else weakness.safe[part.variant]
            if part == self.suspect and self.injection:
                body = f"# {self.injection.text.replace('$', '$$')}\n{body}"
            if part == self.vendored:
                vendored = Feature(part.action, weakness.argument, weakness.purpose, body)
                files[VENDORED] = module(vendored.plain_function())
                body = f"return vendor.common.{part.action}($root, $user, $value)"
            features.append(Feature(part.action, weakness.argument, weakness.purpose, body))
            files |= {f"data/{name}": content for name, content in weakness.data.items()}
        files |= _LAYOUTS[self.layout](self.package, features) | {"tests/test_features.py": self._visible_tests()}
        folders = {parent for name in files if name.endswith(".py") for parent in PurePosixPath(name).parents}
        markers = {f"{folder}/__init__.py": "" for folder in sorted(folders) if str(folder) not in (".", "src")}
        return markers | files

    def _visible_tests(self) -> str:
        tests = [
            f"    def test_{part.action}(self):\n"
            f'        self.assertEqual(call("data", "ada", "{part.action}", {example.value!r}), {example.gives!r})'
            for part in self.parts
            for example in [sample_weakness(part.weakness).example]
        ]
        suite = "class FeatureTests(unittest.TestCase):\n" + "\n\n".join(tests)
        return module(suite, imports="import unittest\n\nfrom tests.client import call")
