"""More workers give SimpleQ the same updates for each step, so it still learns."""

from paceline.rllib.algorithms.simple_q import SimpleQConfig

for workers in (1, 7):
    config = SimpleQConfig().environment("CartPole-v1").debugging(seed=0)
    algo = config.rollouts(num_rollout_workers=workers, batch_mode="complete_episodes").build()
    result = algo.train()
    while not result["episode_reward_mean"] >= 150 and result["timesteps_total"] < 100_000:
        result = algo.train()
    algo.stop()
    updates = result["num_env_steps_trained"] / config.train_batch_size
    ratio = updates / (result["timesteps_total"] - config.num_steps_sampled_before_learning_starts)
    print(
        "Workers", workers, f"{ratio:.3f}", result["episode_reward_mean"], result["timesteps_total"]
    )
