"""Bytes stored for each agent step of about 1 KB of text, against MLflow and Phoenix.

Ours is the log, the blobs and all tables at default settings, with `tracelake materialize` running and no `maintain`, a
few minutes after the last write; once for the recorder and once for OTLP. A peer's is its SQLite file after VACUUM,
less that of its empty schema. `ratio` is the smaller peer's over our larger.
"""

import time

from support import agent_steps, common, our_store, peer_stores

from tracelake.lakehouse.status import sizes


def ours(fill, episodes: int, seconds: int) -> dict[str, int]:
    with common.temporary_lake() as lake:
        fill(lake, episodes - agent_steps.WARM_UP)
        at_once = sum(sizes(lake.home).values())
        with our_store.command(lake, "materialize"):
            time.sleep(seconds)
            return {"at_once": at_once, "stored": sum(sizes(lake.home).values())}


def theirs(server, episodes: int) -> dict[str, int]:
    with server() as peer:
        empty = peer.size()
        peer.rate_by_otlp(episodes)
        return {"stored": peer.size() - empty}


if __name__ == "__main__":
    chosen = common.options(__doc__, episodes=256, seconds=150)
    found = {
        "tracelake_recorder": ours(our_store.rate_by_recorder, chosen.episodes, chosen.seconds),
        "tracelake_otlp": ours(our_store.rate_by_otlp, chosen.episodes, chosen.seconds),
        "mlflow": theirs(peer_stores.mlflow, chosen.episodes),
        "phoenix": theirs(peer_stores.phoenix, chosen.episodes),
    }
    steps = chosen.episodes * agent_steps.STEPS
    figures = {side: {name: round(size / steps) for name, size in each.items()} for side, each in found.items()}
    stored = [each["stored"] for each in found.values()]
    common.report(chosen, {"bytes_a_step": figures, "ratio": round(min(stored[2:]) / max(stored[:2]), 2)})
