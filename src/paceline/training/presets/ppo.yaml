# Settings tuned for well-known envs, by Gymnasium id. benchmarks/scores.py measures them.
CartPole-v1:
  steps: 100_000
  envs: 8
  rollout_steps: 256
  batch_size: 256
  epochs: 20
  gamma: 0.98
  gae_lambda: 0.8
  lr: {start: 1e-3, end: 0}
  clip: {start: 0.2, end: 0}
