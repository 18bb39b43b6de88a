"""What a release has promised: its names and flags, and that its files will open."""

import json
import shutil
from pathlib import Path

import helpers
import numpy as np
import pytest
import surface

import paceline as pl
from paceline.core import archive
from paceline.rllib import Algorithm, SACConfig


def test_no_public_name_argument_or_flag_has_gone():
    assert sorted(surface.promised() - surface.now()) == []


def test_new_public_names_are_deliberate():
    assert sorted(surface.now() - surface.promised()) == [], "Run python tests/surface.py"


@pytest.fixture(params=sorted(helpers.TESTS.glob("stored/v*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("name", ["ppo", "dqn", "sac"])
def test_a_stored_run_acts_as_it_did_and_resumes(stored, name):
    run, expected = stored / name, json.loads((stored / "expected.json").read_text())[name]
    before, agent = helpers.summary(run), pl.load(run)
    assert agent.weights_sha256() == before["policies"]["agent"]["weights_sha256"]
    actions = [agent.step(obs, deterministic=True)[0] for obs in expected["obs"]]
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-4)
    values = [agent.value(obs) for obs in expected["obs"]]
    np.testing.assert_allclose(values, expected["values"], rtol=1e-3, atol=1e-4)
    assert pl.status(run)["status"] == "finished"

    after = pl.train(out=run, resume=True, steps=192, progress=False)
    assert (after.summary["steps"], after.summary["run_id"]) == (192, before["run_id"])
    earned = 64 * agent.cadence.updates_per_step  # So the replay came back, with no new warm-up.
    assert after.summary["updates"] == before["updates"] + earned
    assert after.agent.live_settings()["lr"] == 5e-4
    assert name != "sac" or after.agent.live_settings()["tau"] == 0.005
    steps = [record["steps"] for record in helpers.records(run / "metrics.jsonl")]
    assert steps == list(range(32, 193, 32))


def test_the_other_stored_files_open(stored):
    expected = json.loads((stored / "expected.json").read_text())
    assert list(pl.read_episodes(stored / "play.episodes").returns) == expected["returns"]
    assert pl.load(stored / "agent.safetensors").updates == pl.load(stored / "sac").updates
    page = pl.report(stored, out=stored / "report.html").read_text()
    assert all(name in page for name in ("ppo", "dqn", "sac", "trial-1", "trial-2"))

    settings = json.loads((stored / "sweep" / "sweep.json").read_text())["settings"]
    search, out = {"lr": [1e-3, 1e-2]}, stored / "sweep"
    results = pl.sweep(search=search, out=out, resume=True, progress=False, **settings)
    assert [run.status for trial in results.trials for run in trial.runs] == ["finished"] * 2

    algo = Algorithm.from_checkpoint(stored / "rllib")
    assert algo.train()["training_iteration"] == 2
    algo.stop()


@pytest.mark.slow
def test_a_run_from_before_a_setting_keeps_its_behaviour(out, tmp_path):
    """Released DreamerV3 runs had no reward_loss_coef, and gave that loss a weight of 1."""
    options = {"out": out, "workers": 0, "progress": False}
    pl.train("CartPole-v1", pl.DreamerV3(), steps=32, **options)
    assert pl.load(out).algorithm.reward_loss_coef == 30

    lines = (out / "config.yaml").read_text().splitlines(keepends=True)
    (out / "config.yaml").write_text("".join(x for x in lines if "reward_loss_coef" not in x))
    for path in out.glob("checkpoints/*.safetensors"):
        state = archive.read(path)
        del state.header["policies"]["agent"]["settings"]["reward_loss_coef"]
        archive.write(path, state)

    assert pl.load(out).algorithm.reward_loss_coef == 1
    again = pl.train(config=out / "config.yaml", out=tmp_path / "again", progress=False)
    assert again.agent.algorithm.reward_loss_coef == 1
    resumed = pl.train(resume=True, steps=64, **options)
    assert resumed.agent.live_settings()["reward_loss_coef"] == 1
    assert pl.load(out).algorithm.reward_loss_coef == 1


@pytest.mark.slow
def test_a_sweeps_new_runs_get_the_defaults_of_its_old_ones(out):
    options = {"steps": 200, "envs": 1, "preset": False, "out": out, "progress": False}
    pl.sweep("Pendulum-v1", "sac", search={"gamma": [0.9]}, **options)
    old = out / "trial-1/seed-0/config.yaml"
    old.write_text(old.read_text().replace("\ntau: 0.01\n", "\ntau: 0.005\n"))

    pl.sweep("Pendulum-v1", "sac", search={"gamma": [0.9, 0.8]}, resume=True, **options)
    new = pl.load(out / "trial-2/seed-0").algorithm
    assert (new.tau, new.gamma) == (0.005, 0.8)


@pytest.mark.slow
def test_a_discrete_sac_from_the_first_rllib_layer_keeps_its_target_entropy(tmp_path):
    """Such a checkpoint has no config_key, and its "auto" meant a share of 0.2."""
    algo = SACConfig().environment("CartPole-v1").env_runners(num_env_runners=0).build()
    algo.agents["default_policy"].set(target_entropy_share=0.2)
    path = Path(algo.save(tmp_path), "algorithm.json")
    algo.stop()
    state = json.loads(path.read_text())
    path.write_text(json.dumps({key: x for key, x in state.items() if key != "config_key"}))

    algo = Algorithm.from_checkpoint(tmp_path)
    settings = algo.agents["default_policy"].live_settings()
    algo.stop()
    assert settings["target_entropy_share"] == pytest.approx(0.2)
