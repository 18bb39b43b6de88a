# The defaults of the 2025 paper's own code, which expect a GPU.
paper:
  envs: 16
  size: 200M
  training_ratio: 32
  batch_size: 16
  batch_length: 64
  horizon: 15
  lr: 4e-5
  lr_warmup: 1000
  reward_loss_coef: 1
  replay_size: 5_000_000
