# Settings tuned for well-known envs, by Gymnasium id. benchmarks/scores.py measures them.
CartPole-v1:
  steps: 100_000
  batch_size: 256
Pendulum-v1:
  steps: 200_000
  gamma: 0.95
