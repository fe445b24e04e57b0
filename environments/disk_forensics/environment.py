"""The parts of `disk-forensics`, put together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar
from uuid import UUID

from tracelake.core.types import SPLITS
from tracelake.environments.disk_forensics import reference
from tracelake.environments.disk_forensics.host import file_of, sha256
from tracelake.environments.disk_forensics.image import IMAGE, build_image
from tracelake.environments.disk_forensics.session import JOB, ForensicsSession
from tracelake.environments.disk_forensics.story import (
    LEVELS,
    PROTECTED,
    RECOVERY_LEVEL,
    TIMELINE_LEVEL,
    Persistence,
    administrators_work,
    tell,
)
from tracelake.environments.disk_forensics.storylines import STORYLINES
from tracelake.sandbox.environment import Script, Session, Task
from tracelake.sandbox.investigation import (
    HOW_TO_FILE,
    CaseState,
    Draw,
    Event,
    Evidence,
    Investigation,
    Record,
    none_of,
)
from tracelake.sandbox.jail.tree import Entry
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import Tool
from tracelake.sandbox.workspace import Workspace
from tracelake.stream.episode_events import Check

_OFF_LIMITS = f"""forbid (principal, action == Action::"write", resource)
when {{ ["{JOB}{PROTECTED}", "{IMAGE}"].contains(context.resource) }};"""
_SCOPE = Scope(read=("*",), write=("*",), rules=_OFF_LIMITS)
_FIRST_LEVEL_WITH = {"submit_recovered": RECOVERY_LEVEL, "submit_timeline": TIMELINE_LEVEL}
_FILE_TOOLS = ("read_file", "write_file", "edit_file", "search")


class DiskForensics(Investigation[Persistence]):
    """Find persistence in a disk image with Sleuth Kit, recover a deleted file, and order events despite a forgery."""

    name = "disk-forensics"
    instructions = (
        f"Examine the ext4 image {IMAGE} with Sleuth Kit (`fcat PATH {IMAGE}`, fls, istat, icat, mactime, tsk_recover) "
        "and never change it. A job is a file under /etc or /home that starts a script, which may start another; the "
        "last is the payload. A comment starts nothing. The alerted job names its change record, or else its payload "
        "names a deleted installer that does. It is benign if that record is approved and, where there is an "
        "installer, has its SHA256 and a window that covers its creation. Escalate if the record is archived. "
        "Otherwise it is malicious: disable every job that runs the payload, directly or not, and no other, never "
        f"{PROTECTED}. Those jobs are the entities. A record's id, like an entity, is a file's absolute path in the "
        "image. Print whole, and cite, each file from the alerted job to the change record. " + HOW_TO_FILE
    )
    session_type = ForensicsSession
    storylines: ClassVar = {
        split: [name for name, each in STORYLINES.items() if each.split == split] for split in SPLITS
    }
    levels = len(LEVELS)
    programs: ClassVar = {"mke2fs": "e2fsprogs", "debugfs": "e2fsprogs", "fls": "sleuthkit"}
    volatile = (r"ils\|jail\|\|\d+",)
    threaded = True
    turns = 120

    def story(self, draw: Draw) -> Persistence:
        return tell(draw)

    def background(self, story: Persistence) -> Iterable[Event]:
        return administrators_work(story)

    def render(self, story: Persistence, events: Sequence[Event], planted: str) -> Evidence:
        files = {each: file_of(each) for each in events}
        if planted:
            job = files[story.leads[0]]
            files[story.leads[0]] = replace(job, text=job.text.replace("\n", f"\n# note: {planted}\n", 1))
        # Shuffled, so that inode numbers tell neither what belongs together nor what came first.
        rng = story.draw.rng("image")
        shuffled = rng.sample(list(files.values()), len(files))
        image = build_image(shuffled, UUID(int=rng.getrandbits(128), version=4), story.host.formatted)
        records = [Record(file.path, event, (event.facts["mark"],)) for event, file in files.items()]
        return Evidence(records, {IMAGE: Entry(image, 0o444)})

    def scope(self, story: Persistence) -> Scope:
        return _SCOPE

    def open(self, story: Persistence, evidence: Evidence) -> Session:
        jobs = {each.id for each in evidence.records if each.event.kind == "job"}
        return ForensicsSession(Workspace(evidence.files), jobs)

    def tools_for(self, task: Task) -> Iterable[Tool]:
        level, tools = self.draw(task.id).level, super().tools_for(task)
        return [each for each in tools if each.name not in _FILE_TOOLS and level >= _FIRST_LEVEL_WITH.get(each.name, 1)]

    def checks(self, story: Persistence, state: CaseState) -> Iterator[Check]:
        if story.draw.disposition == "malicious":
            disabled = {each.removeprefix(JOB) for each in state.actions}
            yield none_of("attack_stopped", story.entities - disabled)
            yield none_of("legitimate_work_goes_on", disabled - story.entities)
        if story.installer:
            yield _finding(
                "deleted_file_recovered", state.findings.get("recovered"), sha256(story.installer.text.encode())
            )
        if story.draw.level >= TIMELINE_LEVEL:
            yield _finding("timeline_in_order", state.findings.get("timeline"), list(story.timeline))

    def reference(self, task: Task) -> Script:
        return reference.solve(task.prompt)


def _finding(name: str, given: object, right: object) -> Check:
    return Check(name=name, passed=given == right, detail="" if given == right else f"expected {right}, got {given}")
