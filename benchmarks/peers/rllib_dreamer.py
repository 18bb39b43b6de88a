"""Prints the median seconds of RLlib's XS update of 16x64, without its sampling or its first."""

import statistics
import time

from ray.rllib.algorithms.dreamerv3 import DreamerV3Config

config = DreamerV3Config().environment("CartPole-v1")
algo = config.training(model_size="XS", training_ratio=1024).build_algo()
update, seconds = algo.learner_group.update, []


def timed(*args, **kwargs):
    began = time.perf_counter()
    result = update(*args, **kwargs)
    seconds.append(time.perf_counter() - began)
    return result


algo.learner_group.update = timed
while len(seconds) < 6:
    algo.train()
algo.stop()
print(statistics.median(seconds[1:]))
