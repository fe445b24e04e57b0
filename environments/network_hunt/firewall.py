"""Running an agent's block filter on a capture, with tcpdump in a jail."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tracelake.core.types import as_text
from tracelake.environments.network_hunt.capture import FILE, capture_of
from tracelake.environments.network_hunt.events import Flow
from tracelake.environments.network_hunt.story import Hunt, next_day
from tracelake.sandbox.jail.base import Jail
from tracelake.sandbox.tools import ToolError
from tracelake.sandbox.workspace import Workspace

# libpcap's optimiser can take minutes on a long filter, and changes no result.
_TCPDUMP = f'tcpdump --no-optimize -n -q -tt -r {FILE} -- "$1"'


@dataclass(frozen=True)
class Trial:
    """What a filter did on the next day."""

    missed: Sequence[Flow]
    blocked_in_error: Sequence[Flow]


def matching(jail: Jail, expression: str) -> set[int]:
    """The times of the frames that match, in microseconds. Raises ToolError for a filter that cannot run."""
    result = jail.run(_TCPDUMP, expression)
    if result.limit:
        raise ToolError(f"tcpdump stopped at the limit on {result.limit}")
    if not result.ok:
        raise ToolError(re.sub(r"reading from file.*\n", "", str(as_text(result.output))).strip())
    return {int(whole + part) for whole, part in re.findall(rb"^(\d+)\.(\d{6}) ", result.output, re.MULTILINE)}


def try_on_next_day(story: Hunt, expression: str) -> Trial:
    """It takes the first packet to stop a flow, and any packet to disturb one."""
    attack, legitimate = next_day(story)
    capture = capture_of([*attack, *legitimate])
    with Workspace({FILE: capture.pcap}).open() as jail:
        try:
            matched = matching(jail, expression)
        except ToolError:
            # It ran when it was submitted, but the agent may have put another kind of capture there.
            matched = set()
    return Trial(
        missed=[flow for flow in attack if capture.frames[flow][0].time not in matched],
        blocked_in_error=[flow for flow in legitimate if any(each.time in matched for each in capture.frames[flow])],
    )
