"""Agent steps a second through the recorder and the embedded log, against an MLflow server.

Both get the same text from 64 concurrent episodes of 20 steps. The clock runs from the first send until all can be
read back, with a materializer running beside our client. MLflow is fed in the background, by OTLP and by its own
client, and the faster counts. `ratio` is for the default, in which every call waits for the disk. `ratio_buffered`
is for a recorder that buffers too, and waits at each episode's end. `--interval` is the materializer's.
"""

from support import common, our_store
from support.peer_stores import PeerStore, mlflow, rate

from tracelake.stream.home import Locations


def ours(episodes: int, kafka: str | None, buffer: int = 0, interval: float = 1) -> float:
    with common.temporary_lake() as lake:
        lake.home.remember(Locations(kafka=kafka))
        return our_store.rate_by_recorder(lake, episodes, buffer, interval)


def compare(description: str, kafka: str | None = None) -> None:
    chosen = common.options(description, episodes=1280, repeats=3, interval=1.0)
    figures = common.in_turn(
        chosen.repeats,
        tracelake=lambda: ours(chosen.episodes, kafka, 0, chosen.interval),
        tracelake_buffered=lambda: ours(chosen.episodes, kafka, 2000, chosen.interval),
        mlflow_otlp=lambda: rate(mlflow, chosen.episodes),
    )
    # It is far slower, so one short run shows enough.
    figures |= common.in_turn(1, mlflow_client=lambda: rate(mlflow, 64, PeerStore.rate_by_mlflow_client))
    peer = max("mlflow_otlp", "mlflow_client", key=lambda name: figures[name]["median"])
    ratios = {f"ratio{mode}": common.ratio(figures, f"tracelake{mode}", peer) for mode in ("_buffered", "")}
    common.report(chosen, {"steps_a_second": figures, **ratios})


if __name__ == "__main__":
    compare(__doc__)
