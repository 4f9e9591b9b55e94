"""ENAS (Pham et al., 2018): an LSTM draws the paths that train, and learns by REINFORCE from their accuracy."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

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

_UNITS = 64
_TANH_CONSTANT = 1.5  # bounds the controller's logits
_ENTROPY_WEIGHT = 1e-4
_BASELINE_DECAY = 0.999
_MAX_GRAD_NORM = 5.0
_REWARD_PICTURES = 64  # of the validation split


class Controller(nn.Module):
    """An LSTM on the host that draws paths. A node's inputs are one decision, where the paper points at each."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options = options
        self.cell = nn.LSTMCell(_UNITS, _UNITS, bias=False)
        self.start = nn.Parameter(0.1 * torch.randn(1, _UNITS))
        self.heads = nn.ModuleList(nn.Linear(_UNITS, len(values), bias=False) for values in options.values())
        self.embeddings = nn.ModuleList(nn.Embedding(len(values), _UNITS) for values in options.values())

    def forward(self, rng: random.Random, count: int = 1) -> tuple[Sequence[Values], Tensor, Tensor]:
        """Draw `count` paths, and return them with each one's log probability and entropy."""
        x = self.start.expand(count, -1)
        state = None
        paths: list[dict[str, Any]] = [{} for _ in range(count)]
        log_probabilities = []
        entropies = []
        for (label, values), head, embedding in zip(self.options.items(), self.heads, self.embeddings):
            state = self.cell(x, state)
            log_p = (_TANH_CONSTANT * head(state[0]).tanh()).log_softmax(1)
            indices = torch.tensor([rng.choices(range(len(row)), row)[0] for row in log_p.exp().tolist()])
            x = embedding(indices)
            for path, index in zip(paths, indices.tolist()):
                path[label] = values[index]
            log_probabilities.append(log_p.gather(1, indices[:, None])[:, 0])
            entropies.append(-(log_p.exp() * log_p).sum(1))
        return paths, torch.stack(log_probabilities).sum(0), torch.stack(entropies).sum(0)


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
        (path,), _, _ = self.controller(rng)
        return path

    def after_step(self, path: Values, loss: Tensor) -> None:
        if self.step % max(self.options["arch_every"], 1) == 0:
            rng = self._rng("controller")
            paths, log_p, entropy = self.controller(rng, max(self.options["arch_samples"], 1))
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
        mean = float(rewards.mean())
        decay = _BASELINE_DECAY ** len(rewards)
        self.state["baseline"] = decay * self.state.get("baseline", mean) + (1 - decay) * mean
        self.adam.zero_grad()
        (-(rewards - self.state["baseline"]) * log_p).mean().backward()
        nn.utils.clip_grad_norm_(self.controller.parameters(), _MAX_GRAD_NORM)
        self.adam.step()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"controller": self.controller.state_dict(), "adam": self.adam.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.controller.load_state_dict(saved["controller"])
        self.adam.load_state_dict(saved["adam"])
