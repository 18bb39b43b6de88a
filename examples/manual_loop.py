"""Step the env by hand, train on what happened, and change a setting on the way."""

import gymnasium as gym

import paceline as pl

algo, change = pl.PPO(entropy_coef=0.01), {"entropy_coef": 0.001}  # Or pl.DQN(), {"epsilon": 0.01}

env = gym.make("CartPole-v1")
agent = algo.build(env.observation_space, env.action_space, seed=0, steps=38_400)
buffer = pl.Buffer(capacity=100_000)
obs, _ = env.reset(seed=0)
for iteration in range(150):
    for _ in range(256):
        action = agent.act(obs)
        next_obs, reward, terminated, truncated, _ = env.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated)
        obs = env.reset()[0] if terminated or truncated else next_obs
    metrics = agent.learn(buffer)
    if iteration == 60:
        agent.set(**change)
    if iteration % 50 == 49:
        print(
            f"{agent.steps:,} steps: loss {metrics['loss']:.3f}, entropy {metrics['entropy']:.3f}"
        )

print("Return:", pl.evaluate(agent, "CartPole-v1", episodes=10).return_mean)
