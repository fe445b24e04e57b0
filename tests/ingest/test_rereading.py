import json
from collections import Counter

from conversations import CONVERSATIONS
from playing import sql
from traces import chat, import_records, otlp, span

from tracelake.ingest import importing, rereading
from tracelake.ingest.transcript import Transcript
from tracelake.lakehouse.audit.tables import audit
from tracelake.replay.buffer.admission import Admission
from tracelake.replay.corrections.purging import plan_purge, record_purge
from tracelake.stream.control_events import AssignmentsAccepted, EpisodeRef
from tracelake.stream.reward import RewardWeights


def admitted(lake, episodes=None, **options):
    episodes = episodes or [EpisodeRef(**row) for row in lake.query("SELECT episode_id, hash FROM episodes")]
    admission, left_out = Admission(lake, {}, RewardWeights()), Counter()
    admission.admit_foreign(())
    return list(admission.read(episodes, left_out, **options).values()), left_out


def misread(*_):
    (transcript := Transcript()).turn("[toolUse]")
    return transcript


def import_as_the_release_misread(lake, monkeypatch, *read_rightly):
    with monkeypatch.context() as earlier:
        earlier.setattr(importing, "READER", None)
        for record in read_rightly:
            import_records(lake, record, split="train")
        earlier.setattr(importing, "transcript_from", misread)
        import_records(lake, CONVERSATIONS["bedrock"], split="train")


def test_an_earlier_import_is_read_again_and_its_run_still_gets_what_it_got(lake, monkeypatch):
    import_as_the_release_misread(lake, monkeypatch, chat())
    assert import_records(lake, CONVERSATIONS["bedrock"]).already_there == 1
    assert sql(lake, "SELECT steps, split FROM episodes") == [(2, "train")] * 2
    odd = {"messages": [{"role": "assistant", "content": [{"type": "new"}]}]}
    import_records(lake, odd, {"messages": [{"role": "assistant", "content": "No.", "weight": 0}]}, split="train")
    records, left_out = admitted(lake)
    assert (len(records), left_out) == (2, {"not_understood": 1, "nothing_to_imitate": 1})
    assert [len(each.steps()) for each in records] == [2, 2]
    assert ["[toolUse]"] in [
        [turn.action.text for turn in each.turns] for each in admitted(lake, chosen_before=True)[0]
    ]


def test_a_run_keeps_the_corrected_reading_of_an_import_until_it_is_purged(lake, monkeypatch, no_quality_suites):
    import_as_the_release_misread(lake, monkeypatch)
    rows = sql(lake, "FROM episodes")
    [chosen], _ = admitted(lake)
    lake.home.record_decision(AssignmentsAccepted(episodes={"demonstration/0": chosen.ref}, purpose="demonstration"))
    assert (admitted(lake)[0][0].ref, sql(lake, "FROM episodes"), audit(lake).faults) == (chosen.ref, rows, [])
    monkeypatch.setattr(rereading, "transcript_from", misread)
    assert admitted(lake, [chosen.ref])[0][0].turns == chosen.turns and len(chosen.steps()) == 2
    record_purge(lake, plan_purge(lake, "true", []), "it must go")
    assert (sql(lake, "FROM events WHERE payload LIKE '%Ports?%'"), audit(lake).faults) == ([], [])


def test_a_run_keeps_its_reading_of_a_trace_whatever_readers_came_before_or_after(lake, monkeypatch, no_quality_suites):
    reply = json.dumps({"choices": [{"message": {"role": "assistant", "content": "22."}}]})
    import_records(
        lake, otlp([span("ask", 1, "", gen_ai__request__model="m", gen_ai__completion=reply)]), split="train"
    )
    rows = sql(lake, "FROM episodes")
    [first], _ = admitted(lake, chosen_before=True)
    [chosen], _ = admitted(lake)
    assert [each.turns[0].action.text for each in (first, chosen)] == ["", "22."]
    assert (admitted(lake)[0][0].ref, sql(lake, "FROM episodes"), audit(lake).faults) == (chosen.ref, rows, [])
    monkeypatch.setattr(rereading, "assemble", lambda *_: first)
    assert admitted(lake, [chosen.ref])[0][0].turns == chosen.turns
