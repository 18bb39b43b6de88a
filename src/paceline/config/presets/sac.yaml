# Settings tuned for well-known envs, by Gymnasium id. benchmarks/scores.py measures them.
Pendulum-v1:
  steps: 20_000
  hidden: [64, 64]
  lr: 1e-3
MountainCarContinuous-v0:
  steps: 50_000
  hidden: [64, 64]
  noise_steps: 32
  warmup_steps: 10_000
  n_step: 3
  gamma: 0.995
  target_entropy: -3
  updates_per_step: 0.5
  tau: 0.01
HalfCheetah-v5:
  steps: 100_000
  hidden: [256, 256]
  batch_size: 256
  warmup_steps: 5000
  lr: {start: 1e-3, end: 3e-4}
