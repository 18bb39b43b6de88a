# Settings tuned for well-known envs, by Gymnasium id. benchmarks/scores.py measures them.
CartPole-v1:
  steps: 100_000
  batch_size: 256
Pendulum-v1:
  steps: 200_000
  gamma: 0.95
Acrobot-v1:
  steps: 1_000_000
  envs: 16
  rollout_steps: 4096
  batch_size: 256
  epochs: 4
LunarLander-v3:
  steps: 1_000_000
  envs: 16
  rollout_steps: 4096
  batch_size: 128
  epochs: 6
  gamma: 0.999
  gae_lambda: 0.98
  entropy_coef: {start: 0.01, end: 0}
Hopper-v5:
  steps: 1_000_000
  rollout_steps: 4096
  batch_size: 128
  lr: {start: 5e-4, end: 0}
  gamma: 0.995
  gae_lambda: 0.97
atari:
  steps: 2_000_000
  hidden: []
  rollout_steps: 1024
  batch_size: 256
  epochs: 3
  lr: {start: 5e-4, end: 5e-5}
  entropy_coef: 0.01
