"""Adding what one knows to the record: labels, scores and prices."""

import getpass
from pathlib import Path

from tracelake.api.reader import Reader
from tracelake.api.traces import StrPath
from tracelake.core.files import validated
from tracelake.evaluation import annotations
from tracelake.evaluation.annotation_files import read_annotations
from tracelake.stream.control_events import PriceSet


class Annotating(Reader):
    def annotate(
        self,
        *episodes: str,
        name: str,
        value: annotations.Value | None,
        where: str | None = None,
        comment: str | None = None,
        author: str | None = None,
    ) -> int:
        """Give episodes a label or a score, and return how many. None takes it back. It changes no reward."""
        given = {"name": name, "value": value, "comment": comment, "author": author or getpass.getuser()}
        annotation = validated(annotations.Annotation, given, "annotate")
        with self._writing() as lake, lake.snapshot() as snapshot:
            return annotations.annotate(self.home, snapshot, annotation, episodes, where)

    def annotate_from(self, file: StrPath, *, name: str | None = None, author: str | None = None) -> int:
        """From a CSV, JSON or JSON Lines file. `name` and `author` are for the rows that have none."""
        defaults = {"author": author or getpass.getuser()} | ({"name": name} if name else {})
        with self._writing() as lake, lake.snapshot() as snapshot:
            annotations.record(self.home, given := read_annotations(snapshot, Path(file), defaults, self._note))
        return len(given)

    def set_price(self, model: str, *, input: float, output: float, cached: float | None = None) -> int:
        """In US dollars for a million tokens. Returns how many of the stored turns it prices."""
        prices = {"input_price": input, "output_price": output, "cached_price": input if cached is None else cached}
        with self._writing() as lake:
            self.home.record_decision(validated(PriceSet, prices | {"model": model}, "price"))
        return len(lake.query("SELECT turn FROM turns WHERE model = ? AND cost_basis = 'own'", model))
