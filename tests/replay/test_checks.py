import math

import pytest

from tracelake.core.errors import TracelakeError
from tracelake.replay.buffer.checks import BatchRow, check_batch
from tracelake.stream.episode_record import Segment


def row(name, ids=(1, 2, 3), mask=(False, True, True), logprobs=(-1.0, 0.0), reward=1.0, advantage=0.5):
    return BatchRow(name, Segment(list(ids), list(mask), list(logprobs)), reward, advantage)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"reward": math.nan}, "reward is not a finite"),
        ({"reward": -math.inf}, "reward is not a finite"),
        ({"reward": None}, "reward is not a finite"),
        ({"reward": 2.0}, "between 0 and 1"),
        ({"advantage": math.inf}, "advantage"),
        ({"ids": (1, 2)}, "mask"),
        ({"ids": (1, 2, 10)}, "vocabulary"),
        ({"mask": (False,) * 3}, "no action token"),
        ({"mask": (True, True, False)}, "begins with"),
        ({"logprobs": (-1.0,)}, "lacks a log-prob"),
        ({"logprobs": (-1.0, math.nan)}, "not finite"),
        ({"logprobs": (0.1, -1.0)}, "positive"),
    ],
)
def test_a_bad_row_is_named_with_its_fault(fault, words):
    with pytest.raises(TracelakeError, match=f"episode bad .*{words}"):
        check_batch([row("good"), row("bad", **fault), row("fine")], 10, sampled=True)
