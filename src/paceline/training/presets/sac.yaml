# Settings tuned for well-known envs, by Gymnasium id. benchmarks/scores.py measures them.
Pendulum-v1:
  steps: 20_000
  hidden: [64, 64]
  lr: 1e-3
