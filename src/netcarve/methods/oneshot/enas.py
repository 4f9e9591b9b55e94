"""ENAS (Pham et al., 2018): an LSTM draws the paths that train, and learns by REINFORCE from their accuracy."""

import random
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from netcarve.engine import processes
from netcarve.methods.context import Context
from netcarve.methods.oneshot.single_path import SinglePath
from netcarve.methods.scoring import glanced
from netcarve.methods.searchers import Scores, Searcher
from netcarve.models.space import Space, Values
from netcarve.space.paths import Options

_UNITS, _TANH, _ENTROPY, _DECAY, _CLIP = 64, 1.5, 1e-4, 0.999, 5.0
_PICTURES = 64  # of the validation split, for each reward


class Controller(nn.Module):
    """It lives on the host. A node's inputs are one decision among subsets, where the paper points at each."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options, self.cell = options, nn.LSTMCell(_UNITS, _UNITS, bias=False)
        self.start = nn.Parameter(0.1 * torch.randn(1, _UNITS))
        self.heads = nn.ModuleList(nn.Linear(_UNITS, len(values), bias=False) for values in options.values())
        self.embeddings = nn.ModuleList(nn.Embedding(len(values), _UNITS) for values in options.values())

    def forward(self, dice: random.Random, count: int = 1) -> tuple[list[Values], Tensor, Tensor]:
        """Some paths, with the logarithm of each one's probability and its entropy."""
        x, state, picks, logs, entropies = self.start.expand(count, -1), None, [], [], []
        for head, embedding in zip(self.heads, self.embeddings):
            state = self.cell(x, state)
            log_p = (_TANH * head(state[0]).tanh()).log_softmax(1)
            places = torch.tensor([dice.choices(range(len(row)), row)[0] for row in log_p.exp().tolist()])
            x = embedding(places)
            picks.append(places.tolist())
            logs.append(log_p.gather(1, places[:, None])[:, 0])
            entropies.append(-(log_p.exp() * log_p).sum(1))
        paths: list[Values] = [{k: v[place] for (k, v), place in zip(self.options.items(), row)} for row in zip(*picks)]
        return paths, torch.stack(logs).sum(0), torch.stack(entropies).sum(0)


class Enas(SinglePath):
    default_space, most_evaluations = "darts", 20
    defaults: ClassVar[Values] = {"arch_every": 10, "arch_samples": 20, "arch_rate": 3.5e-4}

    def __init__(self, space: Space, context: Context, options: Values) -> None:
        super().__init__(space, context, options)
        self.controller = Controller(self.choices)
        self.adam = torch.optim.Adam(self.controller.parameters(), options["arch_rate"])
        draw = self.path

        class Drawing(Searcher):
            def candidates(self, scores: Scores, dice: random.Random) -> Iterator[Values]:
                return (draw(dice) for _ in range(50 * self.generation))

        self.searcher = Drawing

    @classmethod
    def passes(cls, options: Values) -> float:
        return 1 + options["arch_samples"] / max(options["arch_every"], 1) / 6

    @torch.no_grad()
    def path(self, dice: random.Random) -> Values:
        return self.controller(dice)[0][0]

    def after_step(self, path: Values, loss: Tensor) -> None:
        if self.step % max(self.options["arch_every"], 1) == 0:
            dice = self._dice("controller")
            paths, log_p, entropy = self.controller(dice, max(self.options["arch_samples"], 1))
            self.reinforce(torch.tensor(processes.team().first(lambda: self._rewards(paths, dice))), log_p, entropy)

    def _rewards(self, paths: list[Values], dice: random.Random) -> list[float]:
        """All on one batch, so that its luck cancels."""
        feed, size = self.context.validation, max(2, min(_PICTURES, self._part.memory.micro_batch))
        batch = feed.plain(np.resize(dice.sample(range(len(feed)), min(size, len(feed))), size))
        return [score.accuracy for score in glanced(self.model, self.context, paths, [batch])]

    def reinforce(self, accuracy: Tensor, log_p: Tensor, entropy: Tensor) -> None:
        rewards = accuracy + _ENTROPY * entropy.detach()
        decay, mean = _DECAY ** len(rewards), float(rewards.mean())
        baseline = self.state["baseline"] = decay * self.state.get("baseline", mean) + (1 - decay) * mean
        self.adam.zero_grad()
        (-(rewards - baseline) * log_p).mean().backward()
        nn.utils.clip_grad_norm_(self.controller.parameters(), _CLIP)
        self.adam.step()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"controller": self.controller.state_dict(), "adam": self.adam.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.controller.load_state_dict(saved["controller"])
        self.adam.load_state_dict(saved["adam"])
