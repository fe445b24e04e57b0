"""What later decisions have done to episodes. It goes by the signed events, never by a derived table."""

from bisect import insort

from tracelake.lakehouse.lake import Lake
from tracelake.stream.control_events import EpisodesPurged, EpisodesRescored, EpisodesWithdrawn, NewScore

_TYPES = [EpisodesWithdrawn.type, EpisodesPurged.type, EpisodesRescored.type]


class Standing:
    def __init__(self, lake: Lake) -> None:
        self.withdrawn: set[str] = set()
        """The purged ones too."""
        self.scores: dict[str, NewScore] = {}
        """Of those that were scored anew."""
        self.last_rescoring = 0
        self._lake, self._position, self._rescorings = lake, 0, list[EpisodesRescored]()
        lake.refresh(events_only=True)
        self.update()

    def update(self) -> None:
        """Take in what the lake has read since."""
        if (end := self._lake.length) <= self._position:
            return
        for _, payload in self._lake.stored_events(_TYPES, range(self._position, end)):
            if isinstance(payload, EpisodesWithdrawn | EpisodesPurged):
                self.withdrawn.update(payload.episode_ids)
            elif isinstance(payload, EpisodesRescored):
                insort(self._rescorings, payload, key=lambda each: each.number)
                self.scores = {score.episode_id: score for each in self._rescorings for score in each.scores}
                self.last_rescoring = self._rescorings[-1].number
        self._position = end

    def bar(self, episode_id: str) -> str | None:
        """Why it is out of use for training. The reward and baseline that an update recorded for it may be old."""
        return "withdrawn" if episode_id in self.withdrawn else "rescored" if episode_id in self.scores else None
