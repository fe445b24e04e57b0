import base64
import hashlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tracelake.core.errors import MalformedEvent
from tracelake.stream.episode_events import EpisodeEnded, ObservationReturned
from tracelake.stream.event import Event, Versions, sign_together
from tracelake.stream.keys import SigningKey
from tracelake.stream.payloads import read_record

KEY = SigningKey()


def sealed(payload="{}", key=KEY, kind="episode.ended"):
    header = {"stream_id": "ep-1", "seq": 3, "type": kind, "schema_version": 1, "run_id": "r", "prev_hash": "a" * 64}
    return Event.seal(payload, key, versions=Versions(policy="p", task="t"), **header)


@given(st.text(st.characters(exclude_categories=())), st.booleans())
def test_any_text_survives_the_round_trip(text, signed):
    event = sealed(ObservationReturned(step=1, text=text).model_dump_json(), KEY if signed else None)
    assert Event.decode(event.encode()) == event
    assert json.loads(event.encode())["payload"]["text"] == text.encode(errors="backslashreplace").decode()


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_change_to_any_one_byte_is_noticed(is_shared):
    record = (signed_together(3)[1] if is_shared else sealed('{"a":1}')).encode()
    for place in range(len(record)):
        with pytest.raises(MalformedEvent):
            Event.decode(record[:place] + bytes([record[place] ^ 0x10]) + record[place + 1 :])


@given(st.integers(0, 900), st.integers(0, 30), st.binary(max_size=30))
def test_damaged_bytes_raise_only_our_error(place, removed, inserted):
    record = sealed().encode()
    damaged = record[:place] + inserted + record[place + removed :]
    if damaged != record:
        with pytest.raises(MalformedEvent):
            Event.decode(damaged)


def test_the_hash_is_over_the_stored_header_and_needs_no_payload():
    record = sealed('{"private":1}').encode()
    header = record[: record.index(b',"hash":')]
    assert hashlib.sha256(header).hexdigest() == json.loads(record)["hash"]
    assert b"private" not in header
    assert hashlib.sha256(b'{"private":1}').hexdigest().encode() not in header


def test_another_spelling_of_the_same_values_is_refused():
    with pytest.raises(MalformedEvent, match="spelled"):
        Event.decode(sealed().encode().replace(b'"seq":3', b'"seq": 3'))


def test_a_signature_cannot_be_stripped_or_swapped():
    event = sealed()
    for signature in (None, SigningKey().sign(f"tracelake-event-1 {event.hash}".encode())):
        with pytest.raises(MalformedEvent, match="signature"):
            Event.decode(event.model_copy(update={"signature": signature}).encode())


@pytest.mark.parametrize("spelling", ["NaN", "Infinity", "-Infinity", "1e999"])
def test_a_non_finite_reward_is_refused_by_name(spelling):
    with pytest.raises(ValidationError, match="reward"):
        EpisodeEnded(status="completed", stop_reason="reported", reward=float(spelling))
    record = sealed(f'{{"status":"completed","stop_reason":"reported","reward":{spelling}}}').encode()
    with pytest.raises(MalformedEvent, match=r"reward: .*finite"):
        read_record(record)


def test_a_type_from_a_later_release_is_kept_if_it_is_json():
    assert read_record(sealed('{"x":1}', kind="new.thing").encode()).type == "new.thing"
    for payload in ('{"x":1},"seq":9', "[" * 100_000):
        with pytest.raises(MalformedEvent, match="not JSON"):
            read_record(sealed(payload, kind="new.thing").encode())


def signed_together(count, key=KEY):
    drafts = [Event.unsigned("{}", KEY.public, vars(sealed()) | {"seq": seq}) for seq in range(count)]
    sign_together(drafts, key)
    return drafts


def test_events_that_share_a_signature_are_each_checked_alone_and_keep_their_hashes():
    events = signed_together(13)
    assert [json.loads(each.encode())["format"] for each in events] == [2] * 12 + [1]
    for each in events:
        assert Event.decode(each.encode()) == Event.intact(vars(each)) == each
        assert Event.unsigned(each.payload, KEY.public, dict(each)).hash == each.hash


def test_a_shared_signature_vouches_for_nothing_else():
    shared, stranger = signed_together(3)[0].signature, sealed()
    signature, hashes = shared.split(".")
    widened = base64.b64encode(base64.b64decode(hashes) + bytes.fromhex(stranger.hash)).decode()
    forgeries = [stranger.model_copy(update={"signature": each}) for each in (shared, f"{signature}.{widened}")]
    for each in (*forgeries, *signed_together(2, SigningKey())):
        with pytest.raises(MalformedEvent, match="signature"):
            Event.decode(each.encode(), KEY)
        with pytest.raises(MalformedEvent, match="signature"):
            Event.intact(vars(each), KEY)
    for event, wrong in (stranger, b"2"), (signed_together(2)[0], b"1"):
        with pytest.raises(MalformedEvent, match="spelled"):
            Event.decode(b'{"format":' + wrong + event.encode()[11:])
