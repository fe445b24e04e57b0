"""Training through an outside agent, and from a teacher."""

import json

import openai
import pytest
from commands import TOY_EXPERIMENT
from outside_agents import ask, loop, outside, tangled
from playing import REPORT, SOLVE, play, sql
from running import interrupt_at
from scripted_model import in_turn, scripted_model
from toy_environment import Untaught

import tracelake
from tracelake.core.errors import BadInput
from tracelake.evaluation.evidence import Evaluations
from tracelake.policy.backends.factory import open_generator
from tracelake.policy.chat.demonstrations import tokenize_demonstration
from tracelake.replay.sources import Sources
from tracelake.rollout.agents.model import ModelAgent
from tracelake.rollout.config import Budget

pytestmark = pytest.mark.usefixtures("no_quality_suites")


@pytest.fixture
def home(lake):
    with tracelake.open(lake.home.path, progress=lambda *_: None) as opened:
        yield opened


def test_a_plain_loop_samples_the_very_tokens_of_the_built_in_one(lake, toy_model):
    model = ModelAgent(open_generator(toy_model, "toy", 0, device="cpu"))
    built_in, own = play(lake, model), play(lake, outside(loop, model))
    [ours], [theirs] = own.segments(), built_in.segments()
    assert vars(ours) == vars(theirs) | {"logprobs": pytest.approx(theirs.logprobs, abs=1e-5)} and len(own.turns) == 2
    assert own.ended == built_in.ended
    [taught] = tokenize_demonstration(model.generator.chat, own)
    assert (taught.token_ids, taught.action_mask) == (ours.token_ids, ours.action_mask)


def test_a_stop_text_ends_the_turn_and_its_stored_ids(lake, toy_model):
    model, replies = ModelAgent(open_generator(toy_model, "toy", 0, device="cpu")), []

    async def agent(episode):
        replies.extend([await ask(episode, episode.messages), await ask(episode, episode.messages, stop="answer")])

    whole, cut = (each.action.tokens.completion_ids for each in play(lake, outside(agent, model)).turns)
    decode = model.generator.chat.decode
    assert cut == whole[: len(cut)] and "answer" in decode(cut) and "answer" not in decode(cut[:-1])
    assert replies[0].tool_calls and not replies[1].tool_calls and "answer" not in replies[1].content


def test_no_request_stops_the_worker_and_a_full_context_can_be_compacted(lake, toy_model, monkeypatch):
    model, codes = ModelAgent(open_generator(toy_model, "toy", 0, device="cpu")), []
    encode = model.generator.chat.encode
    monkeypatch.setattr(model.generator.chat, "encode", lambda text: 1 / 0 if "odd" in text else encode(text))

    async def agent(episode):
        for text in ("odd", "x y " * 200, "odd" * 10**6):
            with pytest.raises(openai.BadRequestError) as caught:
                await ask(episode, [{"role": "user", "content": text}])
            codes.append(caught.value.code)
        await loop(episode)

    record = play(lake, outside(agent, model), budget=Budget(context_tokens=100))
    assert codes == ["invalid_request_error", "context_length_exceeded", "context_length_exceeded"]
    assert record.ended.stop_reason == "reported"


def test_branches_train_each_token_once_and_the_run_can_be_checked_like_any_other(home, lake, toy_model):
    rl = {"updates": 2, "batch_size": 4, "group_size": 4, "replay": {"share": 0}}
    shape = {"model": toy_model, "stages": "rl,evaluation", "rl": rl, "evaluation": {"tasks": 2}}
    result = home.run(TOY_EXPERIMENT, "budget.turns=9", agent=tangled, **shape)
    assert all(gap < 1e-3 for (gap,) in sql(lake, "SELECT sampler_trainer_gap FROM updates"))
    records = lake.records([each for (each,) in sql(lake, "SELECT episode_id FROM samples")])
    for record in records.values():
        assert [each.prefix for each in record.turns] == ["new", "new", "new", "continued", "continued", "rewritten"]
        segments = record.segments()
        assert len(segments) == 5 and record.exit.error is None
        trained = [
            token for each in segments for token, mask in zip(each.token_ids, each.action_mask, strict=True) if mask
        ]
        assert sorted(trained) == sorted(token for each in record.turns for token in each.action.tokens.completion_ids)
        first = record.turns[0].action
        assert (first.request.ignored, first.tokens.temperature) == ({"temperature": 0.123, "top_p": 0.5}, 1)
    sampled = "SELECT sum(completion_tokens) FROM turns SEMI JOIN samples USING (episode_id)"
    assert len(records) == 8 and sql(lake, sampled) == sql(lake, "SELECT sum(action_tokens) FROM updates")
    [agent] = result.disclosures["harness"]["agents"]
    assert agent["prefix_break_rate"] == pytest.approx(1 / 3) and agent["version"] in result.report.read_text()
    assert home.replay(where="true").passed and home.reproduce(result.run_id).passed

    home.evaluate(result.run_id, agent=loop)
    [(weights,)] = sql(lake, "SELECT weights_hash FROM policies WHERE step = 2")
    evidence = Evaluations(lake, result.run_id, Sources(lake)).of(weights)
    assert {each["run_id"] for each in evidence.episodes} == {result.run_id} and evidence.set_aside.total() == 1
    home.withdraw(f"episode_id = '{next(iter(records))}'", reason="a test")
    assert any(each.startswith("withdrawn") for each in home.release(result.run_id).reasons)


def test_a_run_does_not_go_on_with_another_agent(home, lake, toy_model, monkeypatch):
    options = {"model": toy_model, "stages": "rl", "rl": {"updates": 2, "batch_size": 4, "group_size": 4}}
    with tracelake.open(lake.home.path, progress=interrupt_at(("rl", 1))) as other, pytest.raises(KeyboardInterrupt):
        other.run(TOY_EXPERIMENT, agent="outside_agents:loop", **options)
    monkeypatch.setattr("outside_agents.loop", tangled)
    with pytest.raises(BadInput, match="--from-step 1"):
        home.resume(sql(lake, "SELECT run_id FROM runs")[0][0])


def test_workers_play_through_the_agent(home, lake, toy_model):
    rl = {"updates": 1, "batch_size": 4, "group_size": 4, "staleness": 1}
    home.run(TOY_EXPERIMENT, model=toy_model, stages="rl", rl=rl, agent="outside_agents:loop")
    assert sql(lake, "SELECT DISTINCT agent_name, worker IS NOT NULL FROM episodes") == [("outside_agents:loop", True)]


def test_a_teacher_stands_in_for_a_reference_and_collecting_goes_on_where_it_stopped(home, lake):
    with pytest.raises(BadInput, match="no reference solution to imitate"):
        home.plan(TOY_EXPERIMENT, environment=Untaught())
    script, failing = in_turn(SOLVE, REPORT), iter([403, REPORT])
    with scripted_model(lambda body: next(failing, None) or script(body)) as teacher:
        with pytest.raises(BadInput, match="cannot be trained"):
            home.plan(TOY_EXPERIMENT, model=teacher.name)
        options = {"env": Untaught(), "tasks": 4, "dataset": "teacher's"}
        first, second, third = (home.collect(teacher.name, **options) for _ in range(3))
        assert (first.played, first.missing, second.played, second.missing, third.played) == (4, 1, 1, 0, 0)
        assert (third.episodes, third.verified, third.prompt_tokens, third.completion_tokens) == (4, 3, 700, 49)
        assert home.collect(teacher.name, **options | {"tasks": 1}, agent=loop).verified == 1
    result = home.run(
        TOY_EXPERIMENT,
        environment=Untaught(),
        stages="sft,evaluation",
        sft={"where": "dataset IS NOT NULL", "updates": 1, "steps_per_update": 1},
    )
    used = "SELECT count(*), count(agent_name), bool_and(success) FROM episodes SEMI JOIN samples USING (episode_id)"
    assert sql(lake, used) == [(4, 1, True)] and len(sql(lake, f"FROM episodes WHERE {third.where}")) == 4
    assert "no reference" in result.disclosures["checks"]["broken_tasks"]["why_not_run"]


def test_an_export_has_the_conversation_that_the_model_saw(home, lake, toy_model, tmp_path):
    record = play(
        lake, outside(tangled, ModelAgent(open_generator(toy_model, "toy", 0, device="cpu"))), budget=Budget(turns=5)
    )
    for form in ("openai", "atif"):
        home.export_episodes(form, tmp_path / form)
    [messages] = (json.loads(each.read_text())["messages"] for each in (tmp_path / "openai").glob("*.jsonl"))
    assert [each["role"] for each in messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert messages[3]["content"] == "step 3: saved"
    [steps] = (json.loads(each.read_text())["steps"] for each in (tmp_path / "atif").glob("*.json"))
    prompts = [each["metrics"]["prompt_token_ids"] for each in steps if each["source"] == "agent"]
    assert [*map(len, prompts)] == [each.action.prompt_tokens for each in record.turns]
