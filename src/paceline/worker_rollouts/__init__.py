"""In-worker rollouts: a worker acts for many rounds by itself, with a NumPy copy of a small policy.

This saves a round trip to the trainer and a compiled call in each round. On CartPole with one
worker, whole runs took 4.5 s of CPU time with it and 9.9 s without for PPO (8 envs, 60,000 steps),
and 8.7 s and 14.2 s for DQN (1 env, 12,000 steps): medians of three, on two busy cores.
"""
