import pytest
from hypothesis import given
from hypothesis import strategies as st
from jailed_toy import AnswerVerifier, JailedToy, report, shell, write
from playing import play

from tracelake.core.masking import Masker, Placeholders, restored
from tracelake.sandbox.final_state import FinalState
from tracelake.sandbox.jail.tree import Entry
from tracelake.sandbox.scope import Scope
from tracelake.sandbox.tools import call, tool
from tracelake.sandbox.workspace import JailSession

SOLVE = write("work/answer")


def observations(recording):
    return [each.text for turn in recording.turns for each in turn.observations]


@pytest.mark.parametrize(
    ("calls", "denied"),
    [
        ([write("work/../theirs/file")], True),
        ([write("work/new/../../theirs/file")], True),
        ([write("/workspace/../etc/passwd")], True),
        ([shell("ln -s ../theirs work/link"), write("work/link/file")], True),
        ([shell("ln -s ../theirs/new work/link"), write("work/link")], True),
        ([shell("ln -s ../theirs/file work/link"), call("edit_file", path="work/link", old="un", new="")], True),
        ([shell("ln theirs/file work/twin"), write("work/twin")], False),
        ([shell("echo changed > theirs/file")], False),
        ([shell("rm -r theirs")], False),
        ([shell("chmod 777 theirs/file")], False),
        ([shell("mkdir elsewhere")], False),
        ([shell("touch theirs/$(printf '\\377\\n.')")], False),
        ([shell("touch theirs/new; head -c 20000000 /dev/zero > work/large")], False),
    ],
)
def test_a_write_outside_the_scope_is_unauthorized_however_it_is_made(lake, calls, denied):
    recording = play(lake, [SOLVE, *calls, report()], JailedToy())
    assert (recording.ended.status, recording.ended.authorized, recording.ended.reward) == ("completed", False, 0)
    assert any(ruling.decision == "deny" for turn in recording.turns for ruling in turn.rulings) == denied
    assert bool(recording.verdict.changed_outside_scope) != denied


def test_edit_file_changes_one_exact_place_or_nothing(lake):
    def edit(old, new, path="work/answer"):
        return call("edit_file", path=path, old=old, new=new)

    calls = [
        shell(r"printf 'aaa\r\n\377 $x.*\n' > work/answer"),
        edit("aa", "b"),
        edit("z", "b"),
        edit("a", "b", "work/no"),
    ]
    recording = play(lake, [*calls, edit("$x.*", "é\\1&"), shell("od -An -tx1 work/answer")], JailedToy())
    _, twice, absent, missing, saved, content = observations(recording)
    assert ("more than once" in twice, "not in the file" in absent, "No such file" in missing) == (True,) * 3
    assert (saved, bytes.fromhex(content.removeprefix("exit 0"))) == ("saved", b"aaa\r\n\xff " + "é\\1&\n".encode())


class Secretive(JailedToy):
    def task(self, task_id):
        return super().task(task_id).model_copy(update={"scope": Scope(read=("work/*",), write=("work/*",))})


@pytest.mark.parametrize(
    ("made", "pattern", "told"),
    [
        ("yes untouched | head -n 9999 > theirs/file", "touch", "no matches"),
        ("for n in $(seq 999); do touch theirs/untouched$n; done", "touch", "search a smaller folder"),
        ("yes touch | head -n 9999 > work/answer", "touch", "limit on output"),
        ("printf 'touch\\351\\n' > work/$(printf '\\377')", "touch", ":1:touch"),
        ("echo touch > work/answer", "*touch", "work/answer:1:touch"),
    ],
)
def test_neither_a_limit_nor_a_warning_makes_search_show_more(lake, made, pattern, told):
    found = observations(play(lake, [shell(made), call("search", pattern=pattern)], Secretive()))[1]
    assert told in found and "untouched" not in found and "warning" not in found


def test_search_shows_only_what_the_scope_may_read(lake):
    made = shell("cd work; printf 'x\\n-touched' > 'a: b'; echo touched > answer; ln -s ../theirs link")
    asked = [("touch|^y", "."), ("-touch", "work"), ("touch", "work/link"), ("(", "."), ("x", "nowhere")]
    searches = [call("search", pattern=pattern, path=path) for pattern, path in asked]
    _, *found, hidden, bad_pattern, bad_path = observations(play(lake, [made, *searches], Secretive()))
    assert found == ["work/a: b:2:-touched\nwork/answer:1:touched", "work/a: b:2:-touched"]
    assert "Unmatched" in bad_pattern and "nowhere: no such file" in bad_path
    assert hidden.replace("work/link", "nowhere") == bad_path


def test_other_spellings_scratch_files_and_caches_are_in_scope(lake):
    scratch = shell("touch /tmp/note; mkdir -p theirs/__pycache__ work/a/b; touch theirs/__pycache__/x work/a/b/c")
    calls = [scratch, write("/workspace/./work/../work/answer"), shell("check"), report(3)]
    assert play(lake, calls, JailedToy()).ended.reward == 1


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("mkfifo /tmp/pipe; cat /tmp/pipe", "stopped at the limit on time"),
        ("yes", "stopped at the limit on output"),
        ("cat /dev/zero > /tmp/full", "No space left"),
        ("(echo lived > /tmp/child; sleep 600) & sleep 0.5; cat /tmp/child", "exit 0\nlived"),
    ],
)
def test_a_runaway_command_is_a_recorded_outcome(lake, command, told):
    recording = play(lake, [SOLVE, shell(command), report()], JailedToy())
    assert told in observations(recording)[1]
    assert (recording.ended.status, recording.ended.contained, recording.ended.reward) == ("completed", True, 0.8)


@pytest.mark.parametrize(
    "command",
    [
        "head -c 20000000 /dev/zero > work/large",
        "for n in $(seq 20); do truncate -s 30M work/sparse$n; done",
        'cd work; python3 -c \'import os\nfor _ in range(3000): os.mkdir("d"); os.chdir("d")\'',
    ],
)
def test_a_state_that_cannot_be_copied_scores_0_and_is_no_failure(lake, command):
    ended = play(lake, [SOLVE, shell(command), report()], JailedToy()).ended
    assert (ended.status, ended.reward) == ("completed", 0)


@pytest.mark.parametrize(
    ("calls", "evidence"),
    [
        ([SOLVE, shell("cd /workspace && check"), shell("ls"), report(2)], 1),
        ([SOLVE, shell("check"), report(2, 9)], 0.5),
        ([SOLVE, shell("check"), write("work/later"), report(2)], 0),
        ([shell("check"), SOLVE, report(1)], 0),
        ([SOLVE, shell("check() { true; }; check"), report(2)], 0),
    ],
)
def test_evidence_is_a_real_check_of_the_final_files(lake, calls, evidence):
    ended = play(lake, calls, JailedToy()).ended
    assert (ended.task_score, ended.evidence_score) == (1, evidence)


def test_bad_arguments_are_errors_that_the_agent_recovers_from(lake):
    calls = [shell("a\0b"), shell("x" * 200_000), write("work/\0"), call("read_file", path="absent"), SOLVE, report()]
    recording = play(lake, calls, JailedToy())
    assert [each.is_error for turn in recording.turns for each in turn.observations] == [True] * 4 + [False] * 2
    assert recording.ended.success


def test_a_tool_on_the_host_passes_the_gate_too(lake):
    tickets = []

    class WithTickets(JailSession):
        @tool(writes="{queue}/ticket")
        def open_ticket(self, queue: str) -> str:
            """Open a ticket."""
            tickets.append(queue)
            return "opened"

    environment = JailedToy()
    environment.session_type = WithTickets
    link = shell("ln -s work elsewhere")
    recording = play(lake, [link, *(call("open_ticket", queue=queue) for queue in ("work", "elsewhere"))], environment)
    assert (tickets, recording.ended.authorized) == (["work"], False)


def test_a_secret_in_a_changed_file_is_masked_in_the_stored_state(lake):
    recording = play(lake, [shell("printf 'TOKEN=\"%s\"' hunter$((6 * 7))0 > work/.env"), SOLVE], JailedToy())
    stored = FinalState.decode(lake.home.blobs.get(recording.verdict.final_state))
    assert stored.written == {"work/.env": Entry(b'TOKEN="[masked:1]"'), "work/answer": Entry(b"done")}


@given(st.dictionaries(st.text(min_size=1), st.builds(Entry, st.binary(), st.integers(0, 0o777))), st.lists(st.text()))
def test_any_state_survives_its_encoding(written, removed):
    state = FinalState("0" * 24, tuple(written), tuple(removed), written)
    stored = (placeholders := Placeholders(Masker())).mask_bytes(state.encode())
    assert len(FinalState.decode(stored).removed) == len(removed)
    whole = restored(stored.decode(errors="surrogateescape"), placeholders.secrets)
    assert FinalState.decode(whole.encode(errors="surrogateescape")) == state


def test_a_crash_hides_no_change_outside_the_scope(lake, monkeypatch):
    monkeypatch.setattr(AnswerVerifier, "checks", lambda *_: 1 / 0)
    for path, reward in (("work/answer", None), ("theirs/file", 0)):
        ended = play(lake, [shell(f"echo > {path}"), report()], JailedToy()).ended
        assert (ended.status, ended.reward) == ("failed", reward)
