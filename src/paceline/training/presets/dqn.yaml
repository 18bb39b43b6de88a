# Settings tuned for well-known envs, by Gymnasium id. benchmarks/scores.py measures them.
CartPole-v1:
  steps: 50_000
  hidden: [64, 64]
