# Settings tuned for well-known envs, by Gymnasium id. benchmarks/scores.py and long_runs.py
# measure them.
Pendulum-v1:
  steps: 20_000
  hidden: [64, 64]
  lr: 1e-3
  tau: 0.005
MountainCarContinuous-v0:
  steps: 50_000
  hidden: [64, 64]
  noise_steps: 32
  warmup_steps: 10_000
  n_step: 3
  gamma: 0.995
  target_entropy: -3
  updates_per_step: 0.5
BipedalWalker-v3:
  steps: 200_000
  # Without both, some seeds learn only to stand still.
  noise_steps: 8
  n_step: 3
HalfCheetah-v5:
  steps: 100_000
  hidden: [256, 256]
  batch_size: 256
  warmup_steps: 5000
  tau: 0.005
  lr: {start: 1e-3, end: 3e-4}
FetchPush-v4:
  steps: 300_000
  envs: 4
  her: true
  hidden: [128, 128, 128]
  batch_size: 256
  updates_per_step: 0.5
  gamma: 0.95
  tau: 0.05
  lr: {start: 1e-3, end: 3e-4}
  warmup_steps: 20_000
  # Until the block has been moved, all actions have one value. With less entropy, the arm drifts
  # away and never touches it.
  target_entropy: {start: 0.5, end: -1}
