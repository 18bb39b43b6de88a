"""The same config in a loop of one's own, and then with a grid of learning rates.

python build_and_train.py [ITERATIONS]
"""

import sys

from tuner import config

from paceline.rllib import air, tune

iterations = int(sys.argv[1]) if sys.argv[1:] else 50
algo = config.build()
for _ in range(iterations):
    result = algo.train()
    print(result["training_iteration"], result["timesteps_total"], result["episode_reward_mean"])
print("Evaluation:", algo.evaluate()["evaluation"]["episode_reward_mean"])
algo.stop()

config.training(lr=tune.grid_search([1e-2, 1e-3, 1e-4]))
try:
    config.build()
except ValueError as error:
    print(error)
run_config = air.RunConfig(stop={"training_iteration": min(iterations, 3)})
results = tune.Tuner("DQN", run_config=run_config, param_space=config).fit()
print("Trials:", results.num_terminated)
