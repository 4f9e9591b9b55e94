"""ENAS (Pham et al., 2018): an LSTM draws the paths that train, and learns by REINFORCE from their accuracy."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.engine import processes
from netcarve.methods.oneshot.single_path import SinglePath
from netcarve.methods.searchers import Scores, Searcher
from netcarve.models.space import Space, Values
from netcarve.space import Architecture
from netcarve.space.paths import Options
from netcarve.training.context import Context
from netcarve.training.evaluation import evaluate_with_batch_stats

_ENTROPY_WEIGHT = 1e-4
_BASELINE_DECAY = 0.999
_MAX_GRAD_NORM = 5.0
_REWARD_PICTURES = 64  # of the validation split


class Draws(NamedTuple):
    """Some paths, each with its log probability, its entropy and, by label, the log probabilities of all values."""

    paths: Sequence[Values]
    log_p: Tensor
    entropy: Tensor
    distributions: dict[str, Tensor]


class Controller(nn.Module):
    """An LSTM that draws paths. A node's inputs are one decision, where the paper points at each.

    Args:
        options: The values of each label.
        units: The size of the LSTM.
        tanh_constant: Bounds the logits, unless it is None.
        temperature: Divides them first.
        biases: For some labels, what is added to each logit last.
    """

    def __init__(
        self,
        options: Options,
        units: int = 64,
        tanh_constant: float | None = 1.5,
        temperature: float = 1,
        biases: Mapping[str, Sequence[float]] | None = None,
    ) -> None:
        super().__init__()
        self.options = options
        self.tanh_constant, self.temperature, self.biases = tanh_constant, temperature, biases or {}
        self.cell = nn.LSTMCell(units, units, bias=False)
        self.start = nn.Parameter(0.1 * torch.randn(1, units))
        self.heads = nn.ModuleList(nn.Linear(units, len(values), bias=False) for values in options.values())
        self.embeddings = nn.ModuleList(nn.Embedding(len(values), units) for values in options.values())

    def forward(self, rng: random.Random, count: int = 1) -> Draws:
        """Draw `count` paths."""
        x = self.start.expand(count, -1)
        state = None
        paths: list[dict[str, Any]] = [{} for _ in range(count)]
        log_probabilities = []
        distributions = {}
        for (label, values), head, embedding in zip(self.options.items(), self.heads, self.embeddings):
            state = self.cell(x, state)
            distributions[label] = log_p = self._shaped(head(state[0]), label).log_softmax(1)
            drawn = [rng.choices(range(len(row)), row)[0] for row in log_p.exp().tolist()]
            indices = torch.tensor(drawn, device=x.device)
            x = embedding(indices)
            for path, index in zip(paths, drawn):
                path[label] = values[index]
            log_probabilities.append(log_p.gather(1, indices[:, None])[:, 0])
        entropies = [-(log_p.exp() * log_p).sum(1) for log_p in distributions.values()]
        return Draws(paths, torch.stack(log_probabilities).sum(0), torch.stack(entropies).sum(0), distributions)

    def _shaped(self, logits: Tensor, label: str) -> Tensor:
        logits = logits / self.temperature
        if self.tanh_constant is not None:
            logits = self.tanh_constant * logits.tanh()
        return logits + logits.new_tensor(self.biases[label]) if label in self.biases else logits


def reinforce(
    optimizer: torch.optim.Optimizer,
    rewards: Tensor,
    log_p: Tensor,
    baseline: float | None,
    decay: float = _BASELINE_DECAY,
    penalty: Tensor | float = 0,
) -> float:
    """Update a controller from the rewards of some draws. Return the new `baseline`, the rewards' running mean."""
    mean = float(rewards.mean())
    kept = decay ** len(rewards)
    baseline = kept * (mean if baseline is None else baseline) + (1 - kept) * mean
    optimizer.zero_grad()
    ((-(rewards - baseline) * log_p).mean() + penalty).backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], _MAX_GRAD_NORM)
    optimizer.step()
    return baseline


class _ControllerDraws(Searcher):
    """Proposes what the trained controller draws."""

    draw: Callable[[random.Random], Values]

    def candidates(self, scores: Scores, rng: random.Random) -> Iterator[Values]:
        return (self.draw(rng) for _ in range(50 * self.generation))


class Enas(SinglePath):
    default_space = "darts"
    defaults: ClassVar[Values] = {"arch_every": 10, "arch_samples": 20, "arch_rate": 3.5e-4}
    searcher = _ControllerDraws
    most_evaluations = 20

    @classmethod
    def passes(cls, options: Values) -> float:
        return 1 + options["arch_samples"] / max(options["arch_every"], 1) / 6

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        super().__init__(space, context, options)
        self.controller = Controller(self.choices)
        self.adam = torch.optim.Adam(self.controller.parameters(), options["arch_rate"])

    def create_searcher(self, evaluations: int, feasible: Callable[[Architecture], bool] | None = None) -> Searcher:
        searcher = super().create_searcher(evaluations, feasible)
        if isinstance(searcher, _ControllerDraws):
            searcher.draw = self.path
        return searcher

    @torch.no_grad()
    def path(self, rng: random.Random) -> Values:
        return self.controller(rng).paths[0]

    def after_step(self, path: Values, loss: Tensor) -> None:
        if self.step % max(self.options["arch_every"], 1) == 0:
            rng = self._rng("controller")
            paths, log_p, entropy, _ = self.controller(rng, max(self.options["arch_samples"], 1))
            accuracies = processes.team().first(lambda: self._accuracies(paths, rng))
            self.reinforce(torch.tensor(accuracies), log_p, entropy)

    def _accuracies(self, paths: list[Values], rng: random.Random) -> list[float]:
        """Evaluate all the paths on one batch, so that its luck cancels."""
        feed = self.context.validation
        size = max(2, min(_REWARD_PICTURES, self._trainer.context.memory.micro_batch))
        batch = feed.plain(np.resize(rng.sample(range(len(feed)), min(size, len(feed))), size))
        return [result.accuracy for result in evaluate_with_batch_stats(self.model, self.context, paths, [batch])]

    def reinforce(self, accuracy: Tensor, log_p: Tensor, entropy: Tensor) -> None:
        rewards = accuracy + _ENTROPY_WEIGHT * entropy.detach()
        self.state["baseline"] = reinforce(self.adam, rewards, log_p, self.state.get("baseline"))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"controller": self.controller.state_dict(), "adam": self.adam.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.controller.load_state_dict(saved["controller"])
        self.adam.load_state_dict(saved["adam"])
