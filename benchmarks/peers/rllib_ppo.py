"""python rllib_ppo.py A SEED. The envs are in the trainer's process, which is quickest here."""

import timing
import torch
from ray.rllib.algorithms.ppo import PPOConfig

given = timing.SETTINGS
algo = (
    PPOConfig()
    .environment(timing.ENV)
    .env_runners(num_env_runners=0, num_envs_per_env_runner=given["envs"])
    .training(
        train_batch_size_per_learner=given["rollout_steps"],
        minibatch_size=given["batch_size"],
        num_epochs=given["epochs"] - 1,  # Its rollouts are padded, which adds a gradient step.
        gamma=given["gamma"],
        lambda_=given["gae_lambda"],
        lr=[[0, given["lr"]["start"]], [given["steps"], 0.0]],
        clip_param=given["clip"]["start"],  # It takes no schedule.
        use_kl_loss=False,
        grad_clip=0.5,
    )
    .rl_module(model_config={"fcnet_hiddens": given["hidden"], "vf_share_layers": False})
    .debugging(seed=timing.SEED)
    .build_algo()
)
steps = 0
timing.begin()
while steps < given["steps"]:
    steps = int(algo.train()["num_env_steps_sampled_lifetime"])

module = algo.get_module()
(adam,) = algo.learner_group._learner._named_optimizers.values()


def act(obs):
    answer = module.forward_inference({"obs": torch.from_numpy(obs)[None]})
    return int(answer["action_dist_inputs"].argmax())


timing.finish(act, updates=int(next(iter(adam.state.values()))["step"]))
algo.stop()
