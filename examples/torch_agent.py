"""A whole agent in PyTorch, which gets Paceline's workers, pacing, checkpoints and run folder."""

import copy

import numpy as np
import torch

import paceline as pl

torch.set_num_threads(1)


class Reinforce(pl.Algorithm):
    default_envs = 8

    lr: pl.Live = 0.02  # So it takes a schedule, and `paceline set` can change it.
    gamma: float = 0.98
    rollout_steps: int = 1024

    def create(self, spec, seed):
        return ReinforceAgent(self, spec, seed)


class ReinforceAgent(pl.Agent):
    def __init__(self, algorithm, spec, seed):
        super().__init__(algorithm, spec, seed)
        self.cadence = pl.Cadence(algorithm.rollout_steps, 1 / algorithm.rollout_steps)
        torch.manual_seed(seed)
        self.network = torch.nn.Sequential(
            torch.nn.Linear(spec.inputs["obs"].size, 32),
            torch.nn.Tanh(),
            torch.nn.Linear(32, spec.branches[0]),
        )
        self.mean_squares = [torch.zeros_like(x) for x in self.network.parameters()]

    def policy(self):
        network = copy.deepcopy(self.network)  # It goes on acting while the original learns.

        def act(obs, mask, memory, keys, deterministic):
            with torch.no_grad():
                scores = network(torch.from_numpy(obs["obs"])).numpy()
            if not deterministic:
                scores += [np.random.default_rng(key).gumbel(size=mask.shape[1]) for key in keys]
            return pl.Decision(discrete=np.where(mask, scores, -np.inf).argmax(axis=1)[:, None])

        return act

    def update(self, buffer, updates=None):
        ids, continues = buffer.by_episode(buffer.take_new())
        steps, gamma = buffer.transitions(ids), self.algorithm.gamma
        # An episode that the rollout's end or a time limit cut is taken to go on as it was.
        returns = np.where(continues | steps.terminated, 1, 1 / (1 - gamma)) * steps.reward[:, 0]
        for at in reversed(np.flatnonzero(continues)):
            returns[at] += gamma * returns[at + 1]
        advantages = torch.tensor((returns - returns.mean()) / (returns.std() + 1e-8))

        logits = self.network(torch.tensor(steps.obs["obs"]))
        choices = torch.distributions.Categorical(logits=logits - 1e9 * torch.tensor(~steps.mask))
        loss = -(advantages * choices.log_prob(torch.tensor(steps.discrete[:, 0]))).mean()
        weights, lr = list(self.network.parameters()), self.live_settings()["lr"]
        gradients = torch.autograd.grad(loss, weights)
        for weight, gradient, mean_square in zip(
            weights, gradients, self.mean_squares, strict=True
        ):
            mean_square.lerp_(gradient**2, 0.1)  # RMSprop
            weight.data -= lr * gradient / (mean_square.sqrt() + 1e-8)
        yield pl.Progress(updates=1, remaining=0, metrics={"loss": loss.item()})

    def arrays(self):
        return {name: x.detach().numpy().copy() for name, x in self.tensors().items()}

    def restore(self, arrays):
        for name, x in self.tensors().items():
            x.data = torch.tensor(arrays[name])

    def tensors(self):
        weights = {f"weights/{name}": x for name, x in self.network.named_parameters()}
        return weights | {f"optimizer/{at}": x for at, x in enumerate(self.mean_squares)}


pl.train("CartPole-v1", Reinforce(), steps=40_000, out="runs/reinforce", force=True)
print("Return:", pl.evaluate("runs/reinforce", algo=Reinforce()).return_mean)
