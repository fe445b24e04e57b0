"""Fetching and verifying the checkpoints that orders name, while the worker goes on playing."""

from concurrent.futures import Future
from functools import partial
from pathlib import Path

from tracelake.core.background import in_background
from tracelake.core.errors import TracelakeError
from tracelake.policy.checkpoint_files import for_prompting, for_sampling
from tracelake.policy.checkpoints import prompting_hash, published_folder
from tracelake.stream.control_events import Orders
from tracelake.stream.home import Home


def fetch_in_background(home: Home, orders: Orders) -> Future[Path]:
    return in_background(partial(_verified_folder, home, orders))


def _verified_folder(home: Home, orders: Orders) -> Path:
    if orders.prompting_hash is None:
        return published_folder(home, orders.policy, for_sampling)
    # The servers sample, and the learner has verified the weights that it gave them.
    folder = home.checkpoints.fetch(orders.policy.path, for_prompting)
    if prompting_hash(folder) != orders.prompting_hash:
        raise TracelakeError(f"{folder}: its config or tokenizer are missing, or are not those that the learner has")
    return folder
