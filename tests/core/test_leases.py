"""Leases in a real bucket, between holders whose clocks differ."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from commands import wait_for

from tracelake.core.bucket import Bucket
from tracelake.core.errors import LeaseLost, TracelakeError
from tracelake.core.storage import Folder


@pytest.mark.parametrize("place", ["folder", "bucket"])
def test_of_many_who_ask_at_once_one_holds_it_until_it_is_given_back(place, tmp_path, request):
    storage = Folder(tmp_path) if place == "folder" else Bucket(request.getfixturevalue("bucket"))
    leases, name = storage.leases(600), "runs/a/lock"
    for _ in range(2):
        assert not leases.is_held(name)
        with ExitStack() as held, ThreadPoolExecutor(4) as pool:
            got = list(pool.map(held.enter_context, [leases.attempt(name) for _ in range(4)]))
            assert (got.count(None), leases.is_held(name), leases.names("runs")) == (3, True, [name])


@pytest.mark.parametrize("skew", [-600, 600])
def test_a_silent_holder_is_replaced_and_fenced_off_whatever_the_clocks_say(bucket, monkeypatch, skew):
    now, put, cut_off = time.time, Bucket.put, set()
    monkeypatch.setattr(time, "time", lambda: now() + skew)

    def unless_cut_off(files, name, *given, **named):
        if name in cut_off:
            raise TracelakeError("the network is down")
        return put(files, name, *given, **named)

    monkeypatch.setattr(Bucket, "put", unless_cut_off)
    patient, hasty = Bucket(bucket).leases(600), Bucket(bucket).leases(1)
    with patient.holding("long"), hasty.holding("import.lock") as first:
        cut_off.add("1")
        wait_for(lambda: not patient.is_held("import.lock"))
        assert hasty.is_held("long")
        with patient.attempt("import.lock", least_token=7) as second:
            cut_off.clear()
            with pytest.raises(LeaseLost, match="taken over import"):
                first.confirm()
            second.confirm()
            assert (first.token, second.token) == (1, 7)
