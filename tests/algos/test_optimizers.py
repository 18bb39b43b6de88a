"""An algorithm's own Optax transforms for the parts of its networks."""

import helpers
import numpy as np
import optax
import pytest
from gymnasium import spaces

import paceline as pl
from paceline.core.rows import blank_segment
from paceline.nets.optimizers import DEFAULT, adam

SPACES = spaces.Box(0, 1, (2,)), spaces.Discrete(2)


def decay_only(settings):
    return optax.chain(optax.set_to_zero(), optax.add_decayed_weights(-settings["decay"]))


def adamw(settings):
    return optax.adamw(settings["lr"])


class TwoOptimizers(pl.A2C):
    decay: pl.Live = 0.5

    def optimizers(self):
        return {"actor": decay_only, DEFAULT: adamw}


def update(agent):
    """The weights before and after one gradient step, by part."""
    buffer, before = pl.Buffer(99), agent.arrays()
    buffer.extend(blank_segment(agent.spec, 0, 8))
    agent.learn(buffer, updates=1)
    keys = {part: f"weights/{part}/layers/0/bias" for part in ("actor/body", "critic")}
    return [(before[key], agent.arrays()[key]) for key in keys.values()]


def test_each_part_gets_its_own_transform_which_follows_edits_and_is_saved(tmp_path):
    agent = TwoOptimizers(hidden=[4], rollout_steps=8, lr=0.01).build(*SPACES)
    actor, critic = update(agent)
    np.testing.assert_allclose(actor[1], 0.5 * actor[0], 1e-6)
    np.testing.assert_allclose(abs(critic[1] - critic[0]), 0.01, 0.01)  # Adam's first step.

    agent.set(decay=0.25)
    agent.save(tmp_path / "agent")
    loaded = pl.load(tmp_path / "agent", algo=TwoOptimizers)
    with helpers.compilations() as compiled:
        actor, _ = update(agent)
        update(loaded)
    assert not compiled
    np.testing.assert_allclose(actor[1], 0.75 * actor[0], 1e-6)
    np.testing.assert_equal(loaded.arrays(), agent.arrays())


@pytest.mark.parametrize("parts", [("critics", DEFAULT), ("critic",)])
def test_an_unknown_or_missing_part_is_refused(parts):
    class Mistaken(pl.A2C):
        def optimizers(self):
            return dict.fromkeys(parts, adam)

    with pytest.raises(pl.InputError, match="parts are trunk, actor, critic"):
        Mistaken().build(*SPACES)
