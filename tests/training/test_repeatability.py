"""Hardware changes the speed, never the result."""

import os
import time

import helpers
import numpy as np
import pytest
import toys
from helpers import train

import paceline as pl


def weights(algo, env_kwargs=None, **options):
    env_kwargs = {"actions": "box" if algo in ("sac", "td3") else "discrete", **(env_kwargs or {})}
    result = train(toys.Match, algo, env_kwargs=env_kwargs, **{"envs": 5, "steps": 400, **options})
    assert result.summary["updates"] > 0
    return result.summary["weights_sha256"]


@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac", helpers.slow("td3")])
@pytest.mark.parametrize("pace", ["exact", helpers.slow("serial")])
def test_workers_and_timing_do_not_matter(algo, pace):
    found = {weights(algo, {"jitter": 0.001}, workers=n, pace=pace) for n in (0, 1, 2, 5)}
    assert len(found) == 1


@pytest.mark.slow
def test_the_seed_and_the_pace_do_matter():
    assert len({weights("ppo"), weights("ppo", seed=1), weights("ppo", pace="serial")}) == 3


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_one_core_gives_what_several_do():
    program = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import numpy as np, paceline as pl
from gymnasium import spaces
rng, buffer = np.random.default_rng(0), pl.Buffer()
for step in range(200):
    buffer.add(rng.normal(size=24), step % 4, rng.normal(), rng.normal(size=24), False)
dqn = pl.DQN(hidden=[512] * 3, batch_size=2048)
agent = dqn.build(spaces.Box(-9, 9, (24,)), spaces.Discrete(4))
agent.learn(buffer, updates=6)
print(agent.weights_sha256())
"""
    one, many = (
        helpers.run_python("-c", program, n, env=helpers.AS_USERS_COMPILE) for n in (1, 64)
    )
    assert one == many


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac", helpers.slow("td3")])
def test_an_env_that_reuses_its_array_trains_like_one_that_copies(algo):
    assert weights(algo, {"reuse": True}, workers=0) == weights(algo, workers=0)


@pytest.mark.slow
def test_checkpoints_reports_and_evaluation_leave_the_weights_alone(out):
    busy = {"out": out, "eval_every": 100, "checkpoint_every": 64, "report_every": 10}
    assert weights("dqn", prioritized=True, **busy) == weights("dqn", prioritized=True)


def test_copies_of_an_env_get_distinct_seeds():
    with helpers.pool_of(toys.Match, envs=6, workers=2) as pool:
        noise = pool.receive()["agent"]["obs"][:, 1]
    assert len(set(noise)) == 6


@pytest.mark.slow
@pytest.mark.parametrize(("envs", "workers"), [(1, 0), (3, 2), (50, 1)])
def test_updates_per_step_means_what_it_says(envs, workers):
    sizes = {"envs": envs, "workers": workers, "steps": 600}
    assert train(toys.Match, "dqn", updates_per_step=0.3, **sizes).summary["updates"] == int(
        0.3 * (600 - 64)
    )
    ppo_updates = train(toys.Match, "ppo", **sizes).summary["updates"]
    assert ppo_updates == pytest.approx(600 * 2 / 32, abs=2)


@pytest.mark.slow
def test_edits_apply_at_a_fixed_step_however_slow_the_loop_is(out):
    def run(pause, **options):
        with helpers.trainer(toys.Match, steps=640, report_every=128, **options) as trainer:
            rates = []
            for report in trainer:
                time.sleep(pause)
                rates.append((report.steps, report.metrics["lr"]))
                if report.steps == 256:
                    trainer.set(lr=0.5)
        return rates, trainer.summary["weights_sha256"]

    rates, _ = quick = run(0, out=out)
    assert [(steps, lr == 0.5) for steps, lr in rates] == [
        (128, False),
        (256, False),
        (384, False),
        (512, True),
        (640, True),
    ]
    assert run(0.1) == quick
    assert helpers.events(out, "set")[0]["settings"] == {"lr": 0.5}


@pytest.mark.slow
def test_nothing_compiles_once_training_has_begun(out):
    with helpers.compilations() as compiled:
        for algo, actions in (("ppo", "mixed"), ("dqn", "discrete"), ("sac", "box")):
            options = {
                "env_kwargs": {"actions": actions},
                "hidden": [7],
                "envs": 3,
                "eval_every": 100,
            }
            with helpers.trainer(toys.Match, algo, steps=333, **options) as trainer:
                assert compiled
                compiled.clear()
                for _ in trainer:
                    trainer.set(lr=0.01)
            assert not compiled


@pytest.mark.slow
def test_a_saved_agent_acts_the_same_in_a_new_process_and_never_drifts(tmp_path):
    agent = train(toys.Match, env_kwargs={"actions": "box", "shift": 9.0}).agent
    agent.save(tmp_path / "policy")
    before = agent.arrays()
    program = (
        "import sys, paceline as pl; agent = pl.load(sys.argv[1]); "
        "print([agent.step([x, 9], deterministic=True)[0].item() for x in (8, 10)], 'toys' in "
        "sys.modules)"
    )
    expected = [agent.act([x, 9], deterministic=True).item() for x in (8, 10)]
    assert helpers.run_python("-c", program, tmp_path / "policy").strip() == f"{expected} False"

    kwargs = {"env_kwargs": {"actions": "box"}, "episodes": 3, "sample": True}
    assert pl.evaluate(agent, toys.Match, **kwargs) == pl.evaluate(
        agent, toys.Match, workers=0, **kwargs
    )
    assert all(np.array_equal(array, before[name]) for name, array in agent.arrays().items())
