# Settings tuned for well-known envs, by Gymnasium id. benchmarks/scores.py measures them.
CartPole-v1:
  steps: 50_000
  hidden: [64, 64]
MountainCar-v0:
  steps: 120_000
Acrobot-v1:
  steps: 100_000
  updates_per_step: 0.25
  noise_steps: 4
  epsilon: {start: 1, end: 0.02, fraction: 0.15}
atari:
  steps: 2_000_000
  envs: 4
  hidden: []
  batch_size: 32
  updates_per_step: 0.25
  warmup_steps: 20_000
  n_step: 3
  lr: 1e-4
  target_update_steps: 4000
  epsilon: {start: 1, end: 0.01, steps: 200_000}
