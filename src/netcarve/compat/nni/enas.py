"""ENAS behind NNI's interface, with the controller of netcarve's method `enas`."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, SubsetRandomSampler

from netcarve.compat.nni.callbacks import Callback
from netcarve.compat.nni.mutables import InputChoice, LayerChoice, names_of
from netcarve.compat.nni.mutator import Mutator, mask_of
from netcarve.compat.nni.trainer import Trainer, log, to_contiguous
from netcarve.engine import create_supervised_evaluator
from netcarve.errors import InputError
from netcarve.methods.oneshot.enas import Controller, reinforce


class EnasMutator(Mutator):
    """Draws the masks from an LSTM. Each input of a choice without `n_chosen` is a decision of its own.

    Args:
        model: The supernet.
        lstm_size: The LSTM's units.
        lstm_num_layers: Has no effect. The LSTM has one layer.
        tanh_constant: Bounds the logits. None leaves them free.
        cell_exit_extra_step: Has no effect.
        skip_target: The share of such inputs that `sample_skip_penalty` draws the controller towards.
        temperature: Divides the logits.
        branch_bias: In a layer choice with "reduce" in its key, is added to the logits of convolutions and taken
            from the others.
        entropy_reduction: Has no effect. The decisions are summed.

    Attributes:
        sample_log_prob: Minus the log probability of the last draw, as in NNI.
        sample_entropy: The entropy of its decisions.
        sample_skip_penalty: The Kullback-Leibler divergence of its optional inputs from `skip_target`.
    """

    def __init__(
        self,
        model: nn.Module,
        lstm_size: int = 64,
        lstm_num_layers: int = 1,
        tanh_constant: float | None = 1.5,
        cell_exit_extra_step: bool = False,
        skip_target: float = 0.4,
        temperature: float | None = None,
        branch_bias: float = 0.25,
        entropy_reduction: str = "sum",
    ) -> None:
        super().__init__(model)
        self.skip_target = skip_target
        self._optional_inputs: list[str] = []
        self._labels: dict[str, list[str]] = {}  # each key's decisions, whose values are the indices that they choose
        options: dict[str, Any] = {}
        biases = {}
        for mutable in self.decisions:
            count = len(names_of(mutable))
            chosen = mutable.n_chosen if isinstance(mutable, InputChoice) else 1
            if chosen is None:
                own: dict[str, Any] = {f"{mutable.key} {index}": [(), (index,)] for index in range(count)}
                self._optional_inputs += own
            else:
                own = {mutable.key: list(itertools.combinations(range(count), chosen))}
            options |= own
            self._labels[mutable.key] = list(own)
            if isinstance(mutable, LayerChoice) and "reduce" in mutable.key:
                biases[mutable.key] = [branch_bias if _is_convolution(layer) else -branch_bias for layer in mutable]
        self.controller = Controller(options, lstm_size, tanh_constant, temperature or 1, biases)

    def sample_search(self) -> dict[str, Any]:
        draws = self.controller(random.Random(int(torch.randint(2**62, (), device="cpu"))))
        self.sample_log_prob, self.sample_entropy = -draws.log_p[0], draws.entropy[0]
        target = draws.log_p.new_tensor([1 - self.skip_target, self.skip_target]).log()
        optional = (draws.distributions[label][0] for label in self._optional_inputs)
        divergences = (F.kl_div(target, log_p, reduction="sum", log_target=True) for log_p in optional)
        self.sample_skip_penalty = sum(divergences, torch.zeros_like(self.sample_entropy))
        masks = {}
        for mutable in self.decisions:
            indices = [index for label in self._labels[mutable.key] for index in draws.paths[0][label]]
            masks[mutable.key] = mask_of(indices, len(names_of(mutable)))
        return masks

    def sample_final(self) -> dict[str, Any]:
        return self.sample_search()


def _is_convolution(layer: nn.Module) -> bool:
    return "conv" in type(layer).__name__.lower()


class EnasTrainer(Trainer):
    """In each epoch, trains the weights on nine tenths of `dataset_train`, and then the controller on the last tenth.

    Args:
        reward_function: Turns outputs and targets into the controller's reward.
        mutator: The controller. By default it is an `EnasMutator`.
        entropy_weight: The part of the reward that goes to the entropy of a draw.
        skip_weight: The weight of `sample_skip_penalty` in the controller's loss.
        baseline_decay: How much of the rewards' running mean is kept at each draw.
        child_steps: The updates of the weights in an epoch.
        mutator_lr: Adam's learning rate for the controller.
        mutator_steps_aggregate: The draws in one update of the controller.
        mutator_steps: The updates of the controller in an epoch.
        aux_weight: The weight of the loss on the second output, if the model returns two.
        test_arc_per_epoch: The passes over `dataset_valid` after an epoch.

    The other arguments are those of `Trainer`.
    """

    mutator: EnasMutator

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor],
        metrics: Callable[[Any, Any], dict[str, Any]],
        reward_function: Callable[[Any, Any], float],
        optimizer: torch.optim.Optimizer,
        num_epochs: int,
        dataset_train: Any,
        dataset_valid: Any,
        mutator: EnasMutator | None = None,
        batch_size: int = 64,
        workers: int = 4,
        device: Any = None,
        log_frequency: int | None = None,
        callbacks: Sequence[Callback] | None = None,
        entropy_weight: float = 1e-4,
        skip_weight: float = 0.8,
        baseline_decay: float = 0.999,
        child_steps: int = 500,
        mutator_lr: float = 3.5e-4,
        mutator_steps_aggregate: int = 20,
        mutator_steps: int = 50,
        aux_weight: float = 0.4,
        test_arc_per_epoch: int = 1,
    ) -> None:
        if len(dataset_train) < 10:
            raise InputError("dataset_train needs at least ten samples, since a tenth of them train the controller.")
        super().__init__(
            model, mutator or EnasMutator(model), loss, metrics, optimizer, num_epochs, dataset_train, dataset_valid,
            batch_size, workers, device, log_frequency, callbacks
        )  # fmt: skip
        self.mutator.cpu()  # a draw reads each decision, which on a card would wait each time
        self.mutator_optim = torch.optim.Adam(self.mutator.parameters(), mutator_lr)
        self.reward_function = reward_function
        self.entropy_weight, self.skip_weight, self.aux_weight = entropy_weight, skip_weight, aux_weight
        self.baseline: float | None = None
        self.baseline_decay = baseline_decay
        self.child_steps, self.test_arc_per_epoch = child_steps, test_arc_per_epoch
        self.mutator_steps, self.mutator_steps_aggregate = mutator_steps, mutator_steps_aggregate
        border = len(dataset_train) - len(dataset_train) // 10
        loading: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers > 0}
        self.train_loader, self.valid_loader = (
            _endless(DataLoader(dataset_train, batch_size, sampler=SubsetRandomSampler(part), **loading))
            for part in (range(border), range(border, len(dataset_train)))
        )
        self.test_loader = DataLoader(dataset_valid, batch_size, num_workers=workers)
        self._trainer = self._weights_engine(5.0, loss=self._loss_with_auxiliary)

    def _loss_with_auxiliary(self, outputs: Any, targets: Any) -> Tensor:
        if not isinstance(outputs, tuple):
            return self.loss(outputs, targets)
        return self.loss(outputs[0], targets) + self.aux_weight * self.loss(outputs[1], targets)

    def _with_loss(self, x: Any, y: Any, outputs: Any) -> tuple:
        return super()._with_loss(x, y, _main(outputs))

    def train_one_epoch(self, epoch: int) -> None:
        def step(batch: Any) -> tuple:
            with torch.no_grad():
                self.mutator.reset()
            outputs, targets, loss = train(batch)
            return _main(outputs), targets, loss

        with self._trainer.stepping() as train:
            batches = itertools.islice(self.train_loader, self.child_steps)
            self._run_epoch(epoch, "Step", batches, self.child_steps, step)
        evaluator = create_supervised_evaluator(self.model, None, self.device, model_transform=to_contiguous)
        with evaluator.stepping() as evaluate:
            for index in range(self.mutator_steps):
                reward = self._update_controller(evaluate)
                if self.log_frequency and index % self.log_frequency == 0:
                    counts = (epoch + 1, self.num_epochs, index + 1, self.mutator_steps)
                    log.info("RL Epoch [%s/%s] Step [%s/%s]  reward %f  baseline %f", *counts, reward, self.baseline)

    def _update_controller(self, evaluate: Callable[[Any], tuple]) -> float:
        """Score some draws, and learn from them. Return their mean reward."""
        mutator = self.mutator
        rewards, log_p, penalties = [], [], []
        for batch in itertools.islice(self.valid_loader, self.mutator_steps_aggregate):
            mutator.reset()
            outputs, targets = evaluate(batch)
            bonus = self.entropy_weight * mutator.sample_entropy.item()
            rewards.append(float(self.reward_function(_main(outputs), targets)) + bonus)
            log_p.append(-mutator.sample_log_prob)
            penalties.append(mutator.sample_skip_penalty)
        penalty = self.skip_weight * torch.stack(penalties).mean()
        self.baseline = reinforce(
            self.mutator_optim, torch.tensor(rewards), torch.stack(log_p), self.baseline, self.baseline_decay, penalty
        )
        return sum(rewards) / len(rewards)

    def validate_one_epoch(self, epoch: int) -> None:
        for _ in range(self.test_arc_per_epoch):
            self._validate(epoch, self.test_loader)


def _main(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, tuple) else outputs


def _endless(loader: DataLoader) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))
