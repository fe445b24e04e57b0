"""What one long episode costs at 50, 100 and 200 turns, with a chat template that rewrites history at every turn.

The turns are those of support/long_episodes.py, so no model's time is in the figures. Times are processor time.
Through the gateway they take in the agent, which sends its whole conversation with every request. `ids_if_whole` is
the sum of all turns' contexts. `ratio` is the growth in turns over the worst growth of the built-in loop's time, the
bytes and the trainer's tokens, so 1 is linear.
"""

import asyncio
import json
import urllib.request

from support import common
from support.long_episodes import BUDGET, Readings, Writer, group_of

from tracelake.core.process import tune_for_models
from tracelake.lakehouse.materializer.events_to_tables import derive
from tracelake.lakehouse.materializer.log_to_events import ingest
from tracelake.learner.config import OptimizerConfig
from tracelake.learner.network.packing import pack
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.context import EpisodeContext
from tracelake.rollout.gateway.agent import driven_by
from tracelake.rollout.gateway.programs import FunctionProgram
from tracelake.rollout.scheduler import EpisodeScheduler

LINEAR = "playing_seconds", "log_bytes", "table_bytes", "trainer_tokens"


async def plain_loop(episode) -> None:
    messages, headers = episode.messages, {"Authorization": f"Bearer {episode.api_key}"}

    def ask() -> dict:
        body = json.dumps({"model": episode.model, "messages": messages, "tools": episode.tools}).encode()
        request = urllib.request.Request(f"{episode.base_url}/chat/completions", body, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)["choices"][0]["message"]

    while not episode.done:
        messages.append(message := await asyncio.to_thread(ask))
        for call in message["tool_calls"]:
            result = await episode.call(call["function"]["name"], call["function"]["arguments"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def costs(turns: int, program: FunctionProgram | None) -> dict[str, float]:
    with common.temporary_lake() as lake:
        worker = EpisodeScheduler(EpisodeContext(lake.home, common.note, budget=BUDGET), {"readings": Readings()})
        agent, ended = driven_by(program, ModelAgent(Writer())), {}
        playing = common.processor_seconds(lambda: ended.update(worker.play(agent, group_of(0, turns, 1))))
        logged = sum(len(record.value) for batch in lake.home.log.scan({0: 0}) for record in batch.records)
        materializing = common.processor_seconds(lambda: (ingest(lake), derive(lake)))
        [record] = lake.records([ended["rl/0/0"].id]).values()
        assert (len(record.turns), record.ended.stop_reason) == (turns, "reported"), record.ended
        segments, sampled = record.segments(), [each.action.tokens for each in record.turns]
        rows = pack(segments, OptimizerConfig().microbatch_tokens, trees=True)
        return {
            "context_tokens": len(segments[-1].token_ids),
            "ids_if_whole": sum(len(each.token_ids) for each in segments),
            "ids_stored": sum(len(each.prompt_ids) + len(each.completion_ids) for each in sampled),
            "log_bytes": logged,
            "table_bytes": sum(file.stat().st_size for file in lake.home.tables.path.rglob("*.parquet")),
            "trainer_tokens": sum(len(row.ids) for [row] in rows),
            "playing_seconds": round(playing, 3),
            "materializing_seconds": round(materializing, 3),
        }


def main() -> None:
    chosen = common.options(__doc__, turns=[50, 100, 200])
    tune_for_models()
    figures = {}
    for name, program in {"built_in": None, "gateway": FunctionProgram("turns:plain_loop", plain_loop)}.items():
        # Imports, and the trial of the template, are paid once.
        costs(20, program)
        figures[name] = {turns: costs(turns, program) for turns in chosen.turns}
        common.note(name, figures[name])
    least, most = (figures["built_in"][pick(chosen.turns)] for pick in (min, max))
    worst = max(most[name] / least[name] for name in LINEAR)
    common.report(chosen, figures | {"ratio": round(max(chosen.turns) / min(chosen.turns) / worst, 2)})


if __name__ == "__main__":
    main()
