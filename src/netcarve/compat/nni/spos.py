"""Single Path One-Shot behind NNI's interface."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from netcarve.compat.nni import classic_nas
from netcarve.compat.nni.callbacks import Callback
from netcarve.compat.nni.mutables import InputChoice, LayerChoice, Mutable
from netcarve.compat.nni.mutator import Mutator
from netcarve.compat.nni.random import RandomMutator
from netcarve.compat.nni.trainer import Trainer, batch_count, log, show_log
from netcarve.engine import host, nested, processes
from netcarve.engine.placement import own_device
from netcarve.errors import InputError
from netcarve.files import write_json
from netcarve.methods.oneshot.early_stop import EarlyStopScorer
from netcarve.methods.scoreboard import Scoreboard, ScoreFunction, Scores
from netcarve.methods.searchers import Generations, ranked
from netcarve.space import Architecture
from netcarve.space.numbering import relabelled
from netcarve.tasks import Classification

_CACHE = 256_000_000  # bytes


class SPOSSupernetTrainingMutator(RandomMutator):
    """Draws a uniform path or, with `flops_func`, a bin of FLOPs and then a path in it, so that bins are trained alike.

    Args:
        model: The supernet.
        flops_func: Returns the FLOPs of a path, given its masks.
        flops_lb: The lower end of the first bin.
        flops_ub: The upper end of the last bin.
        flops_bin_num: How many bins of equal width lie between them.
        flops_sample_timeout: How many draws may miss the bin before any path is taken.
    """

    def __init__(
        self,
        model: nn.Module,
        flops_func: Callable[[dict[str, Any]], float] | None = None,
        flops_lb: float | None = None,
        flops_ub: float | None = None,
        flops_bin_num: int = 7,
        flops_sample_timeout: int = 500,
    ) -> None:
        if flops_func and (flops_lb is None or flops_ub is None or flops_lb > flops_ub or flops_bin_num < 1):
            raise InputError("With flops_func, give flops_lb, a flops_ub that is no lower, and at least one bin.")
        super().__init__(model)
        self._flops_func = flops_func
        self._attempts = flops_sample_timeout
        self._warned = False
        self._edges = torch.linspace(flops_lb or 0, flops_ub or 0, flops_bin_num + 1, dtype=torch.float64).tolist()

    def sample_search(self) -> dict[str, Any]:
        if self._flops_func is None:
            return super().sample_search()
        index = int(torch.randint(len(self._edges) - 1, (), device="cpu"))
        low, high = self._edges[index : index + 2]
        for _ in range(self._attempts):
            masks = super().sample_search()
            if low <= self._flops_func(masks) <= high:
                return masks
        if not self._warned:
            log.warning("No path of %g to %g FLOPs in %d draws. Such steps train any path.", low, high, self._attempts)
        self._warned = True
        return super().sample_search()


class SPOSSupernetTrainer(Trainer):
    """Trains a supernet on one random path in each step.

    Args:
        train_loader: The training batches, each inputs and targets.
        valid_loader: The validation batches.
        mutator: Draws the paths. By default it is an `SPOSSupernetTrainingMutator`.

    The other arguments are those of `Trainer`. As in NNI, `batch_size` and `workers` have no effect.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor],
        metrics: Callable[[Any, Any], dict[str, Any]],
        optimizer: torch.optim.Optimizer,
        num_epochs: int,
        train_loader: Iterable[Any],
        valid_loader: Iterable[Any],
        mutator: Mutator | None = None,
        batch_size: int = 64,
        workers: int = 4,
        device: Any = None,
        log_frequency: int | None = None,
        callbacks: Sequence[Callback] | None = None,
    ) -> None:
        mutator = mutator or SPOSSupernetTrainingMutator(model)
        super().__init__(
            model, mutator, loss, metrics, optimizer, num_epochs, None, None, batch_size, workers, device,
            log_frequency, callbacks
        )  # fmt: skip
        self.train_loader, self.valid_loader = train_loader, valid_loader
        self._trainer = self._weights_engine(None)

    def train_one_epoch(self, epoch: int) -> None:
        def step(batch: Any) -> tuple:
            self.mutator.reset()
            return train(batch)

        self.mutator.train()
        with self._trainer.stepping() as train:
            self._run_epoch(epoch, "Step", self.train_loader, batch_count(self.train_loader), step)

    def validate_one_epoch(self, epoch: int) -> None:
        self._validate(epoch, self.valid_loader)


class SPOSEvolution:
    """NNI's tuner as a search in this process. Its parents are the best of all time, as in the paper.

    For a limit, override `_is_legal`. Candidates have the form {key: {"_value": name, "_idx": index}}.

    Args:
        max_epochs: How many generations follow the first, which is random.
        num_select: How many of the best candidates are parents.
        num_population: The size of a generation.
        m_prob: The probability that a mutation draws a choice anew.
        num_crossover: How many of a generation are children of two parents.
        num_mutation: How many are mutants. The rest are random.
    """

    def __init__(
        self,
        max_epochs: int = 20,
        num_select: int = 10,
        num_population: int = 50,
        m_prob: float = 0.1,
        num_crossover: int = 25,
        num_mutation: int = 25,
    ) -> None:
        if not 1 <= num_select <= num_population:
            raise InputError("num_select must be from 1 to num_population.")
        self.max_epochs = max_epochs
        self.num_select, self.num_population = num_select, num_population
        self.m_prob = m_prob
        self.num_crossover, self.num_mutation = num_crossover, num_mutation
        self.epoch = 0
        self.seed = 0
        self.checkpoint_dir = "checkpoints"
        self.scores: dict[Architecture, float] = {}
        self._options: dict[str, list[str]] = {}

    def update_search_space(self, search_space: Mapping[str, Any] | nn.Module) -> None:
        """Take the choices from `search_space`, which is a model or NNI's JSON form of a space."""
        if isinstance(search_space, nn.Module):
            inputs = [m.key for m in search_space.modules() if isinstance(m, InputChoice)]
            self._options = {m.key: m.names for m in search_space.modules() if isinstance(m, LayerChoice)}
        else:
            inputs = [key for key, entry in search_space.items() if entry["_type"] != "layer_choice"]
            self._options = {key: list(entry["_value"]) for key, entry in search_space.items()}
        if inputs or not self._options:
            raise InputError("SPOSEvolution needs a space of LayerChoices alone. netcarve.search takes any space.")

    def _is_legal(self, cand: dict[str, Any]) -> bool:
        return True

    def _allowed(self, path: Mapping[str, str]) -> bool:
        # A tuner that has built a model of its own, to count FLOPs, knows the choices by that model's keys.
        models = (value for value in vars(self).values() if isinstance(value, nn.Module))
        keys = [m.key for model in models for m in model.modules() if isinstance(m, LayerChoice)]
        return self._is_legal(relabelled(self._candidate(path), list(dict.fromkeys(keys))))

    def _candidate(self, path: Mapping[str, str]) -> dict[str, Any]:
        return {key: {"_value": name, "_idx": self._options[key].index(name)} for key, name in path.items()}

    def export_results(self, result: Sequence[dict[str, Any]]) -> None:
        """Write the candidates in `result`, the best so far, to checkpoints/GENERATION_RANK.json as masks."""
        if not processes.team().leads:
            return
        for rank, candidate in enumerate(result):
            masks = {key: [name == entry["_value"] for name in self._options[key]] for key, entry in candidate.items()}
            write_json(Path(os.fspath(self.checkpoint_dir), f"{self.epoch:03d}_{rank:03d}.json"), masks)

    def run(
        self, trial: Callable[[], Any], search_space: Mapping[str, Any] | nn.Module | None = None
    ) -> dict[str, Any]:
        """Call a legacy trial for each candidate, and return the best candidate.

        Args:
            trial: Reads its candidate and reports its result through `classic_nas`. It may also return the result.
            search_space: As for `update_search_space`, if that has not been called.
        """
        if search_space is not None:
            self.update_search_space(search_space)
        return self._evolve(Scoreboard(), lambda path: self._run_trial(trial, path))

    def _run_trial(self, trial: Callable[[], Any], path: Architecture) -> float:
        current = classic_nas.Trial(self._candidate(path))
        classic_nas.running.append(current)
        try:
            returned = trial()
        finally:
            classic_nas.running.pop()
        result = returned if current.result is None else current.result
        if result is None:
            raise InputError("The trial gave no result. Let it call report_final_result, or return one.")
        return float(result["default"] if isinstance(result, Mapping) else result)

    def search(
        self,
        model: nn.Module,
        train_loader: Iterable[Any],
        valid_loader: Iterable[Any],
        train_iters: int = 20,
        test_iters: int = 40,
    ) -> dict[str, Any]:
        """Score a trained supernet's paths by accuracy with netcarve's fast scoring, and return the best.

        Args:
            model: The supernet.
            train_loader: Every path's batch norms are recalibrated on the same batches of it.
            valid_loader: Every path is scored on the same batches of it.
            train_iters: How many batches recalibrate.
            test_iters: How many batches score.
        """
        self.update_search_space(model)
        counts = ((train_loader, train_iters), (valid_loader, test_iters))
        batches = processes.team().first(lambda: [list(itertools.islice(*pair)) for pair in counts])  # the same for all
        calibration, validation = nested.to_device(batches, own_device(model))
        board = Scoreboard(parallel=True)
        inputs = [batch[0] for batch in calibration]
        scorer = EarlyStopScorer(model, Classification([]), board, inputs, validation, self.num_select, _CACHE)
        before = {module: module.direct for module in model.modules() if isinstance(module, Mutable)}
        try:
            with host.keeping_memory(True), scorer.running():
                return self._evolve(board, scorer.score, scorer.in_order)
        finally:
            for module, direct in before.items():
                module.direct = direct

    def _evolve(
        self, board: Scoreboard, score: ScoreFunction, order: Callable[[list[Architecture]], list[Architecture]] = list
    ) -> dict[str, Any]:
        if not self._options:
            raise InputError("The search has no space. Pass the model, or NNI's search space, as search_space.")
        show_log()
        searcher = Generations(self._options, self.seed, feasible=self._allowed)
        searcher.generation = self.num_population
        searcher.parents = self.num_select
        searcher.mutation = self.m_prob
        searcher.mutants = self.num_mutation
        searcher.children = self.num_crossover
        self.epoch = 0
        self.scores = {}

        def propose(scores: Scores) -> list[Architecture]:
            return order(searcher.propose(scores)) if self.epoch <= self.max_epochs else []

        board.run(propose, score, after_round=lambda _: self._after_round(board))
        ranking = ranked(self.scores)
        if not ranking or math.isnan(self.scores[ranking[0]]):
            raise InputError("No legal candidate got a score. Loosen _is_legal, or mend the trial.")
        return self._candidate(ranking[0])

    def _after_round(self, board: Scoreboard) -> None:
        self.scores = board.values()
        if board.pending:  # the generation goes on
            return
        self.epoch += 1
        best = ranked(self.scores)[: self.num_select]
        log.info("Generation %d: %d candidates so far, the best at %f", self.epoch, len(board), self.scores[best[0]])
        self.export_results([self._candidate(path) for path in best])
