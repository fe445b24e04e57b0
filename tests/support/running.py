"""Running the toy experiment in the test's own process."""

import json

from commands import TOY_EXPERIMENT
from playing import sql

from tracelake.policy.checkpoints import load_checkpoint
from tracelake.replay.sources import Sources
from tracelake.training.config_files import load_config
from tracelake.training.runner import Runner


def quietly(*_):
    pass


def run(lake, *overrides, run_id="toy", progress=quietly, **options):
    Runner(lake, progress, Sources(lake), **options).start(run_id, load_config(TOY_EXPERIMENT, overrides))


def resume(lake, run_id="toy", progress=quietly):
    Runner(lake, progress, Sources(lake)).resume(run_id)


def from_folder(folder):
    """Overrides for an RL stage alone."""
    return [f"model={json.dumps(str(folder))}", "stages=rl"]


def weights(lake, run_id="toy"):
    return sql(lake, f"SELECT step, stage, weights_hash FROM policies WHERE run_id = '{run_id}' ORDER BY step")


def folder_of(lake, run_id="toy", order="DESC"):
    [(path,)] = sql(lake, f"SELECT path FROM policies WHERE run_id = '{run_id}' ORDER BY step {order} LIMIT 1")
    return lake.home.path / path


def checkpoint(lake, run_id, order):
    return load_checkpoint(folder_of(lake, run_id, order), "cpu")


def interrupt_at(place):
    def progress(activity, done, *_):
        if (activity, done) == place:
            raise KeyboardInterrupt

    return progress
