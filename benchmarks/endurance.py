"""Time for each update and the learner's memory over a long run, against their level at update 200.

It is quickstart with small batches, so that what grows with the number of updates shows most. A time is the mean
over 100 updates, which takes in table maintenance. `ratio` is 1 over the worst growth.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from support import common

from tracelake.training.config_files import load_config

WINDOW = 100


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def main() -> None:
    chosen = common.options(__doc__, updates=2000, batch=16, threads=1)
    levels: dict[int, dict[str, float]] = {}
    last = time.perf_counter(), time.process_time()

    def progress(activity: str, done: int, *_: object) -> None:
        nonlocal last
        if activity == "rl" and done % WINDOW == 0:
            before, last = last, (time.perf_counter(), time.process_time())
            seconds, processor = (round((now - then) / WINDOW, 3) for now, then in zip(last, before, strict=True))
            levels[done] = {"seconds": seconds, "processor_seconds": processor, "mib": round(resident_mib())}
            common.note(done, levels[done])

    # So low a rate keeps the policy, and with it the work of an update, the same throughout.
    settings = ["stages=rl", f"threads={chosen.threads}", "checkpoints.keep=2", "rl.learning_rate=1e-7"]
    shape = [f"rl.updates={chosen.updates}", f"rl.batch_size={chosen.batch}", "rl.group_size=4"]
    with common.temporary_lake() as start, common.temporary_lake() as lake:
        command = ["run", "quickstart", "--home", start.home.path, "--set", "stages=sft", "--set", "sft.updates=5"]
        # In a process of its own, so that the memory of SFT does not hide growth.
        subprocess.run([sys.executable, "-m", "tracelake.cli.main", *command], check=True, stdout=subprocess.DEVNULL)
        config = load_config("quickstart", [f"model={common.last_checkpoint(start)}", *settings, *shape])
        common.run(lake, config, progress=progress)
    later = {update: level for update, level in levels.items() if update >= 200}
    growth = {name: round(max(each[name] for each in later.values()) / later[200][name], 2) for name in later[200]}
    common.report(chosen, {"levels": later, "most_growth": growth, "ratio": round(1 / max(growth.values()), 2)})


if __name__ == "__main__":
    main()
