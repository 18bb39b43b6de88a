"""Envs written in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import paceline as pl


class Countdown(pl.JaxEnv):
    """As `vector_envs.Countdown`, with the mask in the observation."""

    observation_space = spaces.Dict(x=spaces.Box(0, 9, (3,)), action_mask=spaces.MultiBinary(3))
    action_space = spaces.Discrete(3)

    def __init__(self, nan_share=0.0):
        self.nan_share = nan_share

    def reset(self, key):
        length = jax.random.randint(key, (), 1, 6)
        return (length, 0), self.observe(length, 0, 0)

    def step(self, key, state, action):
        length, at = state[0], state[1] + 1
        is_nan = jax.random.uniform(key) < self.nan_share
        reward = jnp.where(is_nan, jnp.nan, at + 10.0 * (action == 1))
        ends = (at == length) & (length % 2 == 1), (at == length) & (length % 2 == 0)
        return (length, at), self.observe(length, at, action), reward, *ends, {"one": 1}

    def observe(self, length, at, action):
        mask = jnp.array([True, True, at % 2 == 0])
        return {"x": jnp.array([length, at, action], jnp.float32), "action_mask": mask}


class Drift(pl.JaxEnv):
    """Its state starts as a whole number. It pays its action, and only the time limit ends it."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Box(2, 4, (1,))
    max_episode_steps = 4

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, key, state, action):
        return state + 0.25, jnp.array([state + 0.25]), action[0], False, False, {}


class Sparse(Drift):
    def step(self, key, state, action):
        info = {"last": jnp.where(state > 0.6, 1, jnp.nan)}
        return *super().step(key, state, action)[:5], info


def logged_cartpole():
    import gymnax
    from gymnax.wrappers import LogWrapper

    env, params = gymnax.make("CartPole-v1")
    return LogWrapper(env), params


class Branching(Drift):
    def step(self, key, state, action):
        if action[0] > 3:  # Not traceable.
            state += 1
        return super().step(key, state, action)


class FourValues(Drift):
    def step(self, key, state, action):
        return super().step(key, state, action)[:4]


class WrongShape(Drift):
    observation_space = spaces.Box(0, 9, (2,))


class Endless(Drift):
    def step(self, key, state, action):
        state = jax.lax.while_loop(lambda x: x > 0.3, lambda x: jnp.abs(x) + 1, jnp.float32(state))
        return super().step(key, state, action)


class Pgx(pl.JaxEnv):
    def __init__(self):
        import pgx

        self.game = pgx.make("2048")
        board = spaces.Box(0, 1, self.game.observation_shape, np.bool_)
        self.observation_space = spaces.Dict(board=board, action_mask=spaces.MultiBinary(4))
        self.action_space = spaces.Discrete(4)

    def reset(self, key):
        state = self.game.init(key)
        return state, {"board": state.observation, "action_mask": state.legal_action_mask}

    def step(self, key, state, action):
        was_legal, state = state.legal_action_mask[action], self.game.step(state, action, key)
        obs = {"board": state.observation, "action_mask": state.legal_action_mask}
        return state, obs, state.rewards[0], state.terminated, state.truncated, {"legal": was_legal}


class Mjx(pl.JaxEnv):
    """A slider that is paid for its position."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))
    max_episode_steps = 10

    def __init__(self):
        import mujoco
        from mujoco import mjx

        xml = """<mujoco><option timestep="0.1"/><worldbody><body>
            <joint name="x" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/>
            </body></worldbody><actuator><motor joint="x"/></actuator></mujoco>"""
        self.mjx, self.model = mjx, mjx.put_model(mujoco.MjModel.from_xml_string(xml))

    def reset(self, key):
        return self.mjx.make_data(self.model), jnp.zeros(2)

    def step(self, key, state, action):
        data = self.mjx.step(self.model, state.replace(ctrl=action))
        return data, jnp.concatenate([data.qpos, data.qvel]), data.qpos[0], False, False, {}
