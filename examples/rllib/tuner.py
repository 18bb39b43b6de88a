"""An RLlib script that asks for seven workers. On two cores they share, and nothing blocks."""

from paceline.rllib.algorithms.dqn import DQNConfig

from paceline.rllib import air, tune

config = (
    DQNConfig()
    .environment("MountainCar-v0")
    .rollouts(num_envs_per_worker=1, num_rollout_workers=7)
    .framework("tf2")
    .training(
        model={"fcnet_hiddens": [32, 32], "fcnet_activation": "relu"},
        train_batch_size=512,
        lr=0.0001,
        gamma=0.95,
    )
    .evaluation(
        evaluation_num_workers=1, evaluation_duration=300, evaluation_duration_unit="timesteps"
    )
)

if __name__ == "__main__":
    stop = {"episode_reward_mean": -120, "training_iteration": 3}
    results = tune.Tuner("DQN", run_config=air.RunConfig(stop=stop), param_space=config).fit()
    print("Iterations:", results.get_best_result().metrics["training_iteration"])
