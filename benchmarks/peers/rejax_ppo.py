"""python rejax_ppo.py WORKLOAD SEED. It trains on gymnax's env, and takes no schedules."""

import jax
import rejax
import timing

given = timing.SETTINGS
ppo = rejax.PPO.create(
    env=timing.ENV,
    agent_kwargs={"activation": "tanh", "hidden_layer_sizes": given["hidden"]},
    total_timesteps=given["steps"],
    eval_freq=given["steps"],
    skip_initial_evaluation=True,
    num_envs=given["envs"],
    num_steps=given["rollout_steps"] // given["envs"],
    num_minibatches=given["rollout_steps"] // given["batch_size"],
    num_epochs=given["epochs"],
    learning_rate=timing.first(given["lr"]),
    clip_eps=timing.first(given["clip"]),
    gamma=given["gamma"],
    gae_lambda=given["gae_lambda"],
    ent_coef=0.0,
    max_grad_norm=0.5,
).replace(eval_callback=lambda *_: None)


@jax.jit
def train(key):
    actor = ppo.train(key)[0].actor_ts
    return actor.params, actor.step


@jax.jit
def act(weights, obs):
    return ppo.actor.apply(weights, obs[None], method="_action_dist").mode()[0]


key = jax.random.PRNGKey(timing.SEED)
compiled = train.lower(key).compile()
timing.begin()
weights, updates = jax.block_until_ready(compiled(key))
timing.finish(lambda obs: int(act(weights, obs)), int(updates))
