"""A home, with all that can be done to it."""

from tracelake.api.annotating import Annotating
from tracelake.api.corrections import Corrections
from tracelake.api.evaluations import Evaluations
from tracelake.api.judging import Judging
from tracelake.api.machines import Machines
from tracelake.api.operations import Operations
from tracelake.api.traces import Traces


class Client(Traces, Evaluations, Annotating, Judging, Corrections, Operations, Machines):
    """What `tracelake.open` gives. Each base class holds one subject's methods. Use it from one thread."""
