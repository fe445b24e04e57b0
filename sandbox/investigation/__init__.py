"""Investigations: a hidden graph of events, evidence rendered from it, and a case that a program checks."""

from tracelake.sandbox.investigation.case import CaseSession, CaseState, JailedCaseSession, close_case
from tracelake.sandbox.investigation.environment import HOW_TO_FILE, Investigation
from tracelake.sandbox.investigation.graph import Disposition, Draw, Event, Evidence, Record, Story
from tracelake.sandbox.investigation.verifier import none_of

__all__ = [
    "HOW_TO_FILE",
    "CaseSession",
    "CaseState",
    "Disposition",
    "Draw",
    "Event",
    "Evidence",
    "Investigation",
    "JailedCaseSession",
    "Record",
    "Story",
    "close_case",
    "none_of",
]
