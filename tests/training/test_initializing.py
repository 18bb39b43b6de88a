"""`initialize_from`, and what a trained agent can say about its actions."""

import judged
import numpy as np
import pytest
import toys
from gymnasium import spaces
from helpers import SMALL, slow, train

import paceline as pl

OBS = np.float32([1, 3])


def started_from(run, **options):
    """The new agent, before any step."""
    options = {"progress": False, "workers": 0, "initialize_from": run, **options}
    with pl.Trainer(options.pop("env", judged.Counted), **options) as trainer:
        return trainer.snapshot()["agent"]


def test_the_algorithm_and_the_architecture_come_from_the_named_run(out, tmp_path):
    old = train(judged.Counted, "dqn", out=out, workers=0, dueling=False).agent
    old.save(tmp_path / "file")
    for source in out, tmp_path / "file":
        new = started_from(source, batch_size=16)
        assert (new.algorithm.name, new.weights_sha256()) == ("dqn", old.weights_sha256())
    with pytest.raises(pl.InputError, match=r"hidden is \[16\].*--initialize-partly"):
        started_from(out, hidden=[8])


@pytest.mark.parametrize("algo", ["ppo", slow("sac")])
def test_a_new_sensor_starts_with_no_effect(out, algo, capfd):
    old = train(judged.Counted, algo, out=out, workers=0).agent
    new = started_from(out, env_kwargs={"sensors": 3}, initialize_partly=True, **SMALL[algo])
    assert "None was left out" in capfd.readouterr().err
    np.testing.assert_allclose(new.probabilities([*OBS, 99]), old.probabilities(OBS), rtol=1e-5)
    assert new.value([*OBS, -5]) == pytest.approx(old.value(OBS), rel=1e-5)


def test_with_a_new_action_only_the_output_layer_starts_anew(out, capfd):
    class Wider(judged.Counted):
        action_space = spaces.Discrete(3)

    old = train(judged.Counted, out=out, workers=0).agent
    new = started_from(out, env=Wider, initialize_partly=True, **SMALL["ppo"])
    assert "These start anew: actor/body/layers/1.\n" in capfd.readouterr().err
    assert new.value(OBS) == old.value(OBS)
    with pytest.raises(pl.InputError, match="no effect without initialize_from"):
        train(Wider, initialize_partly=True)


@pytest.mark.parametrize("algo", [pl.PPO(hidden=[4]), pl.DQN(hidden=[4]), pl.SAC(hidden=[4])])
def test_probabilities_are_those_of_acting(algo):
    agent, mask = algo.build(toys.UNBOUNDED, spaces.Discrete(3)), [1, 0, 1]
    probabilities = agent.probabilities(OBS, mask=mask)
    chosen = agent.act_batch([OBS] * 1000, [mask] * 1000)
    assert (probabilities.sum(), probabilities[1]) == (pytest.approx(1), 0)
    np.testing.assert_allclose(np.bincount(chosen) / 1000, probabilities, atol=0.06)


def test_q_values_agree_with_the_value_and_the_greedy_action():
    agent = train(judged.Counted, "dqn", workers=0, env_kwargs={"pay": 50}).agent
    values = agent.q_values(OBS)
    assert values.max() == pytest.approx(agent.value(OBS))
    assert values.argmax() == agent.act(OBS, deterministic=True)
    assert values[1] == pytest.approx(agent.q_value(OBS, 1))
    assert agent.q_values(OBS, mask=[0, 1])[0] == -np.inf


def test_continuous_actions_have_a_q_value_and_no_list():
    agent = pl.TD3(hidden=[4]).build(toys.UNBOUNDED, spaces.Box(0, 10, (1,)))
    assert agent.q_value(OBS, agent.act(OBS, deterministic=True)) == pytest.approx(agent.value(OBS))
    for method in agent.q_values, agent.probabilities:
        with pytest.raises(pl.InputError, match="Box"):
            method(OBS)
