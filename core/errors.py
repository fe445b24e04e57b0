"""The errors that tracelake reports without a traceback. Each holds one message, so it pickles."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class TracelakeError(Exception):
    """The work could not be done, or a check failed."""

    exit_code = 1


class BadInput(TracelakeError):
    """A file, option, name or query that the user gave cannot be used."""

    exit_code = 2


class NotFound(BadInput):
    """No run, episode or policy has that name."""


class MalformedEvent(TracelakeError):
    """Bytes are not an intact event: their layout, hash, signature or payload is wrong."""


class LostBlob(MalformedEvent):
    """The event is intact, but content that it names is missing or damaged. It may come back."""

    digest = ""


class Outage(TracelakeError):
    """A service did not do what was asked, through no fault of the asker's input."""

    can_pass = True
    """False if the service is there and refuses, as for a wrong password."""


class LogUnavailable(Outage):
    """The log did not confirm a write or answer a read. Nothing may be taken as recorded."""


class StorageFailed(Outage):
    """A file or table could not be read or written."""


class LeaseLost(TracelakeError):
    """Another process has taken over the work, so this one may write nothing more of it."""


class LogGap(TracelakeError):
    """The log no longer holds records that the reader has yet to see."""


def required_reason(reason: str) -> str:
    if not reason.strip():
        raise BadInput("--reason: say what was found")
    return reason


def first_cause(error: BaseException) -> BaseException:
    """Task groups wrap what goes wrong in them."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def explain(error: "ValidationError") -> str:
    """Name each bad field and its fault on one line. Values are left out, as they may be secret."""
    faults = []
    for fault in error.errors()[:10]:
        place = ".".join(str(part) for part in fault["loc"])
        cause = "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"]
        cause = cause.removeprefix("Value error, ")
        faults.append(f"{place}: {cause}" if place else cause)
    return "; ".join(faults)
