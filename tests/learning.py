"""Settings under which each algorithm learns a toy env in seconds, and the means to check it."""

import paceline as pl

QUICK = {
    "ppo": {
        "hidden": [32],
        "steps": 6000,
        "rollout_steps": 256,
        "batch_size": 64,
        "lr": {"start": 5e-3, "end": 5e-4},
    },
    "dqn": {
        "hidden": [32],
        "steps": 3000,
        "warmup_steps": 200,
        "batch_size": 32,
        "target_update_steps": 20,
        "lr": {"start": 5e-3, "end": 2e-4},
    },
    "sac": {
        "hidden": [32],
        "steps": 3000,
        "warmup_steps": 200,
        "batch_size": 64,
        "tau": 0.1,
        "lr": {"start": 1e-2, "end": 5e-4},
    },
}


def learn(algo, env, env_kwargs, **settings):
    options = {"envs": 8, "workers": 0, "progress": False, **QUICK[algo], **settings}
    result = pl.train(env, algo, env_kwargs=env_kwargs, **options)
    assert result.summary["restarts"] == 0  # The toys fail if an action is outside their space.
    return result.agent


def score(agent, env, env_kwargs):
    return pl.evaluate(agent, env, env_kwargs=env_kwargs, episodes=20, workers=0).return_mean


def train(env, algo=None, **options):
    return pl.train(env, algo, **{"progress": False, "envs": 4, "workers": 0, **options})


def quick(algo):
    return {key: value for key, value in QUICK[algo].items() if key != "steps"} | {"gamma": 0.5}
