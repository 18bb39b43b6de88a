"""Evaluation during training: its env, and how its scores reach whatever listens."""

import helpers
import judged
import pytest
from helpers import train, trainer
from PIL import Image

import paceline as pl

EVERY = {"eval_every": 256, "report_every": 64, "eval_episodes": 3, "workers": 0}


def pay_per_step(evaluation):
    return sum(evaluation.returns) / sum(evaluation.lengths)


@pytest.mark.parametrize("delay", [0, helpers.slow(0.05)])
def test_scores_reach_the_loop_and_callbacks_at_the_same_steps_however_slow(out, delay):
    options = {"eval_env_kwargs": {"delay": delay}, "callbacks": (seen := judged.Listener())}
    with trainer(judged.Counted, steps=768, out=out, **options, **EVERY) as running:
        reports = [report for report in running if report.evaluations]
    assert [(x.steps, x.metrics["eval/steps"]) for x in reports] == [
        (384, 256),
        (640, 512),
        (768, 768),
    ]
    assert seen.evaluations == [x for report in reports for x in report.evaluations]
    logged = [x for x in helpers.records(out / "metrics.jsonl") if "eval/return_mean" in x]
    assert logged == [{"steps": x.steps} | x.metrics for x in seen.evaluations]
    assert reports[0].metrics["eval/success_rate"] == seen.evaluations[0].success_rate


def test_a_score_stops_the_run_which_is_then_evaluated_once_more():
    options = {"stop": {"eval/return_mean": 100}, "steps": 2048, "callbacks": judged.Listener()}
    summary = train(judged.Counted, eval_env_kwargs={"pay": 100}, **options, **EVERY).summary
    assert (summary["status"], summary["steps"]) == ("finished", 384)
    assert summary["reason"] == "eval/return_mean >= 100.0"
    assert [x.steps for x in options["callbacks"].evaluations] == [256, 384]


def test_a_closed_run_still_calls_back_with_each_evaluation_and_event():
    seen = judged.Listener()
    with trainer(judged.Counted, steps=10**6, callbacks=seen, **EVERY) as running:
        for report in running:
            if report.steps == 64:
                running.set(lr=0.5)
            if report.steps == 256:
                break
    assert [x.steps for x in seen.evaluations] == [256]
    assert seen.calls == ["start", "start", "set", "interrupted", "end"]
    assert (seen.events[1].steps, seen.events[1].facts["settings"]) == (128, {"lr": 0.5})


def test_the_best_agent_and_evaluate_use_the_evaluation_env_also_after_a_resume(out):
    options = {"env_kwargs": {"pay": 2, "sensors": 3}, "eval_env_kwargs": {"pay": 7}}
    result = train("judged:Counted", out=out, **options, **EVERY)
    played = [pl.evaluate(run, episodes=2) for run in (out, result)]
    assert list(map(pay_per_step, played)) == [7, 7]
    assert result.summary["best"]["score"] > 2 * 5
    assert pay_per_step(pl.evaluate(out, "judged:Counted", episodes=2)) == 2
    seen = judged.Listener()
    pl.train(out=out, resume=True, steps=512, callbacks=seen, progress=False, workers=0)
    assert list(map(pay_per_step, seen.evaluations)) == [7]
    with pytest.raises(pl.InputError, match="cannot change eval_env_kwargs"):
        pl.train(out=out, resume=True, steps=768, eval_env_kwargs={"pay": 1})


def test_another_env_gets_none_of_the_training_envs_arguments(out):
    options = {"env_kwargs": {"pay": 2}, "eval_env": lambda: judged.Counted(pay=9), "out": out}
    assert pay_per_step(pl.evaluate(train(judged.Counted, **options, **EVERY), episodes=1)) == 9
    with pytest.raises(pl.InputError, match=r"eval_env: .*could not store"):
        pl.train(judged.Counted, out=out, resume=True, steps=512)
    assert train(judged.Counted, resume=True, steps=512, **options, **EVERY).agent.steps == 512


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eval_env": "CartPole-v1"}, "For evaluation: The env's agent has"),
        ({"eval_env": "CartPol-v1"}, "For evaluation: .*Did you mean 'CartPole-v1'"),
        ({"eval_env_kwargs": {"splt": 1}}, "takes no argument 'splt'"),
        ({"eval_env": "CartPole-v1", "eval_every": None, "eval_episodes": 10}, "no effect without"),
        ({"eval_video": "avi"}, "eval_video should be 'gif'"),
        ({"eval_video": True, "eval_env": "toys:Match"}, "render"),
        ({"eval_video": True, "eval_env": "jax:jax_toys:Any"}, "no render method"),
        ({"stop": {"eval/reward": 1}}, "Did you mean 'eval/return_mean'"),
    ],
)
def test_bad_input_is_refused_before_the_first_step(out, options, message):
    with pytest.raises(pl.InputError, match=message):
        train(judged.Counted, out=out, **EVERY | options)
    assert not out.exists()


def test_the_first_episode_of_each_evaluation_is_recorded(out):
    seen = judged.Listener()
    train(judged.Counted, out=out, steps=512, eval_video=True, callbacks=seen, **EVERY)
    videos = sorted((out / "videos").iterdir())
    assert [x.name for x in videos] == ["step-000000000256.gif", "step-000000000512.gif"]
    with Image.open(videos[0]) as video:
        assert video.n_frames == 1 + seen.evaluations[0].lengths[0]


def test_an_agents_file_names_a_plain_id_and_no_other_env(tmp_path):
    train("CartPole-v1", workers=0).agent.save(file := tmp_path / "agent")
    assert len(pl.evaluate(file, episodes=2, workers=0).returns) == 2
    train("judged:Counted", workers=0).agent.save(file)
    with pytest.raises(pl.InputError, match=r"trained on judged:Counted.*--env"):
        pl.evaluate(file)


@pytest.mark.slow
def test_the_flags_and_what_the_command_prints(out):
    flags = "--eval-every", 256, "--eval-env-arg", "pay=1000", "--steps", 256, "--out", out
    done = helpers.run(
        "train", "judged:Counted", *flags, "--env-arg", "startup=0.2", *helpers.SMALL_FLAGS
    )
    assert "Starting the envs...\nCompiling the networks...\n" in done.stdout
    assert "Evaluation at step 256: return 3," in done.stdout


def test_two_files_with_one_function_name_are_two_envs(out, tmp_path):
    names = {}
    for pay in 1, 5, 9:
        code = f"import judged\ndef make():\n    return judged.Counted(pay={pay})\n"
        (file := tmp_path / f"split{pay}.py").write_text(code)
        names[pay] = f"{file}:make"
    train(names[1], eval_env=names[5], out=out, **EVERY)
    assert pay_per_step(pl.evaluate(out, episodes=1)) == 5
    with pytest.raises(pl.InputError, match="cannot change eval_env"):
        pl.train(out=out, resume=True, eval_env=names[9])


def test_a_condition_on_a_success_rate_that_never_comes_is_pointed_out(out):
    train("CartPole-v1", out=out, stop={"eval/success_rate": 0.5}, **EVERY)
    assert len(helpers.events(out, "no_success")) == 1
