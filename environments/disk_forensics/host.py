"""Draws the files of one host. The alerted deployment and the administrators' own are drawn alike."""

import hashlib
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from tracelake.environments.disk_forensics.image import File
from tracelake.environments.disk_forensics.storylines import Storyline
from tracelake.sandbox.investigation import Event

HOUR, DAY = 3600, 86_400
Fault = Literal["none", "rejected", "archived", "hash", "window"]
_SUBJECTS, _VERBS = map(
    str.split,
    (
        "apt audit backup cache cert clock config disk dns font index kernel locale log mail metric mirror net package "
        "print queue quota session swap",
        "agent check clean collect export fetch flush guard helper keeper monitor notify probe prune refresh relay "
        "report rotate scan stats sync trim update watch",
    ),
)
_SCRIPT_FOLDERS = ("/usr/local/bin", "/usr/local/sbin", "/usr/local/lib", "/opt/tools")


def event_of(kind: str, file: File, mark: str, causes: Sequence[Event] = ()) -> Event:
    """`mark` is in this file alone, so a step that shows it has shown the file's content."""
    return Event(kind, file.created, {"file": file, "mark": mark}, (file.path,) * (kind == "job"), tuple(causes))


def file_of(event: Event) -> File:
    file: File = event.facts["file"]
    return file


@dataclass
class Host:
    rng: random.Random
    day: int
    names: set[str] = field(default_factory=set)
    retired: Sequence[str] = ()
    """Scripts that a line which is commented out may name, beside some that are gone."""

    def name(self) -> str:
        while (name := f"{self.rng.choice(_SUBJECTS)}-{self.rng.choice(_VERBS)}") in self.names:
            pass
        self.names.add(name)
        return name

    def job_path(self, storyline: Storyline) -> str:
        return storyline.path.format(name=self.name())

    def change_path(self) -> str:
        return f"/var/lib/changes/{self.name()}"

    def some_time(self) -> int:
        return self.day + self.rng.randrange(9 * HOUR, 13 * HOUR)

    def installer(self, created: int, change: str) -> tuple[File, str]:
        """It keeps the older modification time of its download, and is deleted once all is in place."""
        path, mark = f"{self.rng.choice(['/tmp', '/var/tmp', '/root'])}/{self.name()}.sh", self._mark()
        text = f'#!/bin/sh\n# {path}\n# change {change}\necho "unpacking bundle {mark}"\n'
        modified, deleted = created - self.rng.randrange(2 * HOUR, 3 * HOUR), created + 5 * HOUR
        return File(path, text, created, modified, deleted, is_deleted=True), mark

    def change(self, path: str, fault: Fault, installer: File | None) -> Event:
        """Whatever the fault, it draws the same numbers and has the same size."""
        mark, other_hash, early = self._mark(), f"{self.rng.getrandbits(256):064x}", self.rng.randrange(300, 3300)
        status = fault if fault in ("rejected", "archived") else "approved"
        text = f"# {path}\nTicket: {mark}\nStatus: {status}\n"
        if installer:
            digest = other_hash if fault == "hash" else sha256(installer.text.encode())
            start = (installer.modified if fault == "window" else installer.created) - early
            for label, value in (("SHA256", digest), ("Window", f"{_written(start)} to {_written(start + HOUR)} UTC")):
                text += f"{label}: {'-' * len(value) if fault == 'archived' else value}\n"
        filed = self.day - self.rng.randrange(DAY)
        return event_of("change", File(path, text, filed, filed, filed), mark)

    def payload(self, created: int, installer: Event | None, *, is_forged: bool = False) -> Event:
        path, mark = self._script_path(), self._mark()
        origin = f"# installed by {file_of(installer).path}\n" if installer else ""
        text = f'#!/bin/sh\n# {path}\n{origin}echo "would report to https://{mark}.example.net/"\n'
        return event_of("script", self._file(path, text, created, is_forged), mark, [installer] if installer else [])

    def wrapper(self, created: int, runs: Event) -> Event:
        path, mark = self._script_path(), self._mark()
        text = f"#!/bin/sh\n# {path}\n{self._old_line('exec {command}')}exec {_command(file_of(runs).path, mark)}\n"
        return event_of("script", self._file(path, text, created, is_forged=False), mark, [runs])

    def job(
        self, storyline: Storyline, path: str, created: int, runs: Event, change: Event | None, *, is_forged: bool
    ) -> Event:
        """With `change`, it names its change record itself."""
        mark = self._mark()
        text = f"# {path}\n" + (f"# change {file_of(change).path}\n" if change else self._old_line("was {command}"))
        text += storyline.text.format(
            name=path.split("/")[-1].split(".")[0], command=_command(file_of(runs).path, mark)
        )
        return event_of("job", self._file(path, text + "\n", created, is_forged), mark, [change or runs])

    def setting(self, path: str, text: str) -> Event:
        """A file that came with the system, and that an administrator edited on the day."""
        mark, edited = self._mark(), self.some_time()
        file = File(path, f"# {path}\n# revision {mark}\n{text}\n", self.formatted, edited, edited)
        return event_of("setting", file, mark)

    @property
    def formatted(self) -> int:
        return self.day - 200 * DAY

    def _file(self, path: str, text: str, created: int, is_forged: bool) -> File:
        changed = created + self.rng.choice([0, 0, self.rng.randrange(6 * HOUR)])
        modified = self.day - self.rng.randrange(20 * DAY, 180 * DAY) if is_forged else changed
        return File(path, text, created, modified, changed)

    def _old_line(self, form: str) -> str:
        if self.rng.random() > 0.3:
            return ""
        script = self.rng.choice(self.retired) if self.retired and self.rng.random() < 0.5 else self._script_path()
        return f"# {form.format(command=_command(script, self._mark()))}\n"

    def _script_path(self) -> str:
        return f"{self.rng.choice(_SCRIPT_FOLDERS)}/{self.name()}"

    def _mark(self) -> str:
        return f"{self.rng.getrandbits(32):08x}"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _command(script: str, mark: str) -> str:
    return f"{script} --id {mark}"


def _written(seconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))
