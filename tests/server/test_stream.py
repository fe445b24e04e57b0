import asyncio
import json
import re
import threading
from contextlib import ExitStack, aclosing, closing
from itertools import islice
from pathlib import Path

from commands import spawn, wait_for
from playing import logged, record
from serving import serving
from toy_environment import Toy

from tracelake.lakehouse.upkeep.maintenance import maintain
from tracelake.replay.corrections.purging import plan_purge, record_purge
from tracelake.sandbox.containment import Canaries
from tracelake.sandbox.tools import call
from tracelake.server.feed import Feed, Wanted
from tracelake.stream.episode_events import ActionProposed
from tracelake.stream.event import Event, stream_of
from tracelake.stream.home import Locations


def hashes(events):
    return [event["hash"] for _, event in events]


def in_the_log(lake):
    return [Event.decode(each.value).hash for each in logged(lake.home.log)]


def test_a_client_that_keeps_reconnecting_gets_each_event_once_and_in_its_streams_order(any_lake):
    home, got, last_id = any_lake.home, [], None

    def write():
        for number in range(10):
            record(home, tasks=[f"train-{number}", "train-63"])
            home.log.append([(stream_of(each.value), each.value) for each in logged(home.log)[:1]])

    with serving(home.path) as server:
        record(home)
        (writer := threading.Thread(target=write)).start()
        while len(got) < 21 * 9:
            with server.listen("start=beginning", **({"Last_Event_ID": last_id} if last_id else {})) as events:
                got += islice(events, 21)
            last_id = got[-1][0]
        writer.join()
    assert sorted(hashes(got)) == sorted(set(in_the_log(any_lake)))
    for stream_id in {event["stream_id"] for _, event in got}:
        assert [event["seq"] for _, event in got if event["stream_id"] == stream_id] == list(range(9))


def test_what_arrives_while_another_partitions_past_is_read_is_sent_once(broker, lake, monkeypatch):
    lake.home.remember(Locations(kafka=broker.address))
    journal, read_past, written = lake.home.journal(), Feed._read_past, []
    stream = journal.new_stream("ep", None)

    def write(partition):
        written.append(stream.add(ActionProposed(text="a turn")).hash)
        [(_, value)] = journal.hand_over()
        lake.home.log._send([{"topic": lake.home.topic, "partition": partition, "value": value}])

    def slowly(feed, *place):
        write(1)
        wait_for(lambda: feed._reached[1] == 2, 30)
        return read_past(feed, *place)

    async def listen(feed):
        heard = []
        async with aclosing(feed.messages(dict.fromkeys(range(4), 0), Wanted(*[frozenset()] * 3))) as chunks:
            await anext(chunks)
            await asyncio.to_thread(wait_for, lambda: feed._reached.get(1) == 1, 30)
            async for chunk in chunks:
                heard += re.findall(r'"hash":"(\w+)"', chunk.decode())
                if len(heard) >= 3 and len(written) == 3:
                    write(1)
                if written[-1] in heard and len(written) == 4:
                    break
        return heard

    write(0)
    lake.refresh()
    write(1)
    monkeypatch.setattr(Feed, "_read_past", slowly)
    with closing(Feed(lake)) as feed:
        assert asyncio.run(asyncio.wait_for(listen(feed), 60)) == written


def test_filters_a_trimmed_log_and_ids_from_elsewhere(lake):
    [first] = record(lake.home)
    with serving(lake.home.path) as server:
        with server.listen("run=wanted&type=episode.ended&type=verifier.reported") as events:
            record(lake.home, run_id="other")
            lake.home.log.append([("k", b"junk")])
            record(lake.home, run_id="wanted")
            found = list(islice(events, 2))
        assert [(event["run_id"], event["type"]) for _, event in found] == [
            ("wanted", "verifier.reported"),
            ("wanted", "episode.ended"),
        ]
        maintain(lake, everything=True)
        assert logged(lake.home.log) == []
        with server.listen(f"episode={first.episode_id}&start=beginning") as events:
            assert hashes(islice(events, 9))[-1] == first.hash
        with server.listen(Last_Event_ID=found[0][0]) as events:
            assert next(events) == found[1]
        for wrong in ("nonsense", "00000000:1", found[0][0] + "999", found[0][0] + ".0"):
            assert server.ask("/api/events/stream", Last_Event_ID=wrong).status == 400
        assert server.ask("/api/events/stream?runs=typo").status == 400


def test_what_was_purged_while_nobody_listened_is_not_sent_again(lake):
    with serving(lake.home.path) as server:
        with server.listen() as events:
            record(lake.home)
            assert len(list(islice(events, 9))) == 9
        lake.refresh()
        record_purge(lake, plan_purge(lake, "true", []), "a reason")
        with server.listen("start=beginning") as events:
            assert next(events)[1]["type"] == "episodes.purged"


def test_a_client_that_reads_nothing_holds_up_nobody_and_costs_no_memory(lake):
    def resident_mib():
        return int(Path(f"/proc/{server.pid}/statm").read_text().split()[1]) // 256

    def flood(count):
        for _ in range(count):
            stream.record(ActionProposed(text="x" * 200_000))
            assert next(quick)[1]["stream_id"] == stream.id

    stream = lake.home.journal().new_stream("ep", None)
    with serving(lake.home.path, by=spawn) as server, server.listen() as quick, ExitStack() as stack:
        stalled = [stack.enter_context(server.listen()) for _ in range(40)]
        flood(50)
        before = resident_mib()
        flood(100)
        # Queued for each of them, it would be 800 MiB.
        assert resident_mib() - before < 400
        assert hashes(islice(stalled[0], 150)) == in_the_log(lake)
        assert json.loads(server.ask("/api/status").body)["events"] == 150


def test_a_quarantined_episodes_text_is_sent_only_on_request(lake):
    canary = next(iter(Canaries(lake.home).tokens))
    with serving(lake.home.path) as server:
        with server.listen("type=observation.returned") as events:
            record(lake.home, [call("look")], Toy(f"private {canary}".encode()))
            [(_, live)] = islice(events, 1)
        with server.listen("type=action.proposed&start=beginning") as events:
            [(_, past)] = islice(events, 1)
        with server.listen("type=observation.returned&start=beginning&reveal=true") as events:
            [(_, revealed)] = islice(events, 1)
    assert (live["payload"], past["payload"], live["concealed"]) == (None, None, True)
    assert revealed["payload"]["text"] == "private [masked:1]"
