import random
import time

from commands import TOY_EXPERIMENT, fork, tracelake, wait_for
from playing import logged, sql

from tracelake.stream.event import Event


def test_kill_9_at_random_moments_then_resume(any_lake):
    home, log, rng = any_lake.home.path, any_lake.home.log, random.Random(9)

    def size():
        return sum(map(len, log.bounds().values()))

    command, acknowledged = ["run", TOY_EXPERIMENT, "--set", "rl.updates=8"], set()
    for _ in range(4):
        goal = size() + rng.randint(100, 300)
        process = fork(home, *command)
        wait_for(lambda: size() >= goal or process.poll() is not None)  # noqa: B023
        time.sleep(rng.random() / 20)
        process.kill()
        assert process.communicate() and process.returncode == -9
        events = [Event.decode(record.value) for record in logged(log)]
        acknowledged |= {event.hash for event in events}
        command = ["resume", events[0].run_id]
    # Forked commands all order their sets alike. A new interpreter is slow to start, so one log has to do.
    tracelake(home, *command, **({} if any_lake.home.locations.kafka else {"PYTHONHASHSEED": "random"}))

    stored = [row[0] for row in sql(any_lake, "SELECT hash FROM events")]
    assert len(stored) == len(set(stored))
    assert acknowledged < set(stored) == {Event.decode(record.value).hash for record in logged(log)}
    assert sql(any_lake, "SELECT status, attempts FROM runs") == [("completed", 5)]
    assert sql(any_lake, "SELECT step FROM updates WHERE stage = 'rl' ORDER BY 1") == [(n,) for n in range(3, 11)]
    repeats = "SELECT assignment_id FROM episodes WHERE status <> 'abandoned' GROUP BY 1 HAVING count(*) > 1"
    assert sql(any_lake, repeats) == []
    started = "SELECT count(*) FROM events WHERE type = 'episode.started'"
    assert sql(any_lake, started) == sql(any_lake, "SELECT count(*) FROM episodes")
    tracelake(home, "audit")
