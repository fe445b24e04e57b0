"""Which groups of episodes an RL update takes.

Groups are numbered, and an update takes the oldest that have ended. One that is still being played is carried over to a
later update. None is ever dropped: the learner waits rather than let a group pass the staleness bound.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from tracelake.fleet.router import Router
from tracelake.stream.control_events import Assignment, EpisodeRef
from tracelake.training.config import RlConfig

Group = list[Assignment]
# With so many batches waiting for the learner, more would only grow stale.
_ENOUGH_BATCHES = 2


def startable(bound: int, batch: int, unspent: int) -> int:
    """How many more groups may be begun, when `unspent` are running or waiting for this and later updates."""
    return max(0, (bound + 1) * batch - unspent)


class GroupQueue:
    def __init__(
        self,
        router: Router,
        config: RlConfig,
        carried: dict[int, Group],
        drawn: int,
        groups: Iterator[tuple[int, Group]],
        announce: Callable[[str], None],
    ) -> None:
        """`carried` and `drawn` are as the last update left them. `groups` are the later ones, with their numbers."""
        self._router, self._config, self._groups, self._announce = router, config, groups, announce
        self.drawn = drawn
        """One more than the highest number that was taken."""
        self._least = config.fresh_groups(config.batch_size)
        router.enough_groups = _ENOUGH_BATCHES * self._least
        self._ahead = carried
        self._wanted = 0
        """How many of them the router has been asked for."""
        self._chosen: list[int] = []
        self._has_waited = False

    @property
    def carried(self) -> list[int]:
        """The groups that later ones have overtaken."""
        return [number for number in self._ahead if number < self.drawn]

    def reserve(self, count: int, update: int) -> list[Group]:
        """Groups that the next `take` will include."""
        if not self._config.staleness:
            return list(self._peek(count).values())
        self._choose(count, update)
        return [self._ahead[number] for number in self._chosen]

    def take(self, count: int, update: int) -> dict[str, EpisodeRef]:
        self._choose(count, update)
        numbers, self._chosen = sorted(self._chosen), []
        self.drawn, self._wanted = max(self.drawn, numbers[-1] + 1), self._wanted - count
        return self._router.settle([each for number in numbers for each in self._ahead.pop(number)])

    def _peek(self, count: int) -> dict[int, Group]:
        self._ahead.update(islice(self._groups, max(0, count - len(self._ahead))))
        return dict(islice(self._ahead.items(), count))

    def _choose(self, count: int, update: int) -> None:
        config, router = self._config, self._router
        bound = min(config.staleness, config.updates - update - 1)
        # What this update needs beyond the least is not taken from the later ones.
        more = startable(bound, self._least, self._wanted - (count - self._least))
        wanted = self._peek(self._wanted + more)
        router.update = update
        router.want([each for group in islice(wanted.values(), self._wanted, None) for each in group])
        self._wanted += more
        names = {number: group[0].group_id or "" for number, group in wanted.items() if number not in self._chosen}
        needed, last_seen = count - len(self._chosen), -1

        def has_chosen() -> bool:
            nonlocal last_seen
            if len(router.ended_groups) == last_seen or (last_seen := len(router.ended_groups)) < needed:
                return False
            begun = {number: router.begun_at.get(name, update) for number, name in names.items()}
            oldest = sorted(names, key=begun.__getitem__)
            ended = [number for number in oldest if names[number] in router.ended_groups][:needed]
            if len(ended) < needed:
                return False
            taken = set(ended)
            # The others must find room, oldest first, in updates that are within their bounds.
            rest = enumerate(begun[number] for number in oldest if number not in taken)
            fits = all(update + 1 + place // self._least - each <= config.staleness for place, each in rest)
            if is_chosen := fits or ended == oldest[:needed]:
                self._chosen += ended
            elif not self._has_waited:
                self._has_waited = True
                self._announce(f"update {update + 1} waits for slow episodes, which have reached rl.staleness")
            return is_chosen

        router.wait_until(has_chosen)
