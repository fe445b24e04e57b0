"""`tracelake`, in which the second rank alone fails at its first update."""

import os

from tracelake.cli.main import main
from tracelake.core.errors import TracelakeError
from tracelake.learner.trainer import Trainer


def fail(*_):
    raise TracelakeError("its disk is full")


if os.environ["RANK"] == "1":
    Trainer.reinforce = fail
main()
