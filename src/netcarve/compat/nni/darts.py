"""DARTS behind NNI's interface. Its second order follows the paper, which NNI's did not."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, SubsetRandomSampler

from netcarve.compat.nni.callbacks import Callback
from netcarve.compat.nni.mutables import InputChoice, LayerChoice
from netcarve.compat.nni.mutator import Mutator, mask_of
from netcarve.compat.nni.trainer import Trainer, to_contiguous
from netcarve.engine import create_supervised_trainer
from netcarve.methods.darts.relaxation import learning
from netcarve.methods.darts.unrolled import Backward, first_order, second_order


class DartsMutator(Mutator):
    """Mixes the candidates of each layer choice in `model` by a softmax of learnt logits.

    `choices` holds the logits by key. Each layer choice has one more than it has candidates: the last is for `none`.
    """

    _has_dense_masks = True

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        layers = (mutable for mutable in self.decisions if isinstance(mutable, LayerChoice))
        self.choices = nn.ParameterDict([(m.key, nn.Parameter(1e-3 * torch.randn(len(m) + 1))) for m in layers])

    def sample_search(self) -> dict[str, Any]:
        masks = {}
        for mutable in self.decisions:
            if isinstance(mutable, LayerChoice):
                masks[mutable.key] = self.choices[mutable.key].softmax(0)[:-1]
            else:
                masks[mutable.key] = torch.ones(mutable.n_candidates, dtype=torch.bool, device="cpu")
        return masks

    def sample_final(self) -> dict[str, Any]:
        best = {key: logits.detach().softmax(0)[:-1].cpu().max(0) for key, logits in self.choices.items()}
        masks = {key: mask_of([int(top.indices)], len(self.choices[key]) - 1) for key, top in best.items()}
        for node in (mutable for mutable in self.decisions if isinstance(mutable, InputChoice)):
            strengths = [float(best[key].values) if key in best else 0.0 for key in node.choose_from]
            kept = sorted(range(node.n_candidates), key=lambda index: -strengths[index])[: node.n_chosen]
            masks[node.key] = mask_of(kept, node.n_candidates)
            for index, key in enumerate(node.choose_from):
                if key in best and index not in kept:
                    masks[key] = torch.zeros_like(masks[key])
        return masks


class DartsTrainer(Trainer):
    """Trains the weights on the first half of `dataset_train`, and the architecture on the second.

    Args:
        mutator: Holds the architecture parameters. By default it is a `DartsMutator`.
        arc_learning_rate: Adam's learning rate for them.
        unrolled: Whether to use the second-order gradient.

    The other arguments are those of `Trainer`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Any, Any], Tensor],
        metrics: Callable[[Any, Any], dict[str, Any]],
        optimizer: torch.optim.Optimizer,
        num_epochs: int,
        dataset_train: Any,
        dataset_valid: Any,
        mutator: Mutator | None = None,
        batch_size: int = 64,
        workers: int = 4,
        device: Any = None,
        log_frequency: int | None = None,
        callbacks: Sequence[Callback] | None = None,
        arc_learning_rate: float = 3e-4,
        unrolled: bool = False,
    ) -> None:
        mutator = mutator or DartsMutator(model)
        super().__init__(
            model, mutator, loss, metrics, optimizer, num_epochs, dataset_train, dataset_valid, batch_size, workers,
            device, log_frequency, callbacks
        )  # fmt: skip
        self.ctrl_optim = torch.optim.Adam(
            mutator.parameters(), arc_learning_rate, (0.5, 0.999), weight_decay=1e-3, fused=self.device.type == "cuda"
        )
        self.unrolled = unrolled
        middle = len(dataset_train) // 2
        self.train_loader, self.valid_loader = (
            DataLoader(dataset_train, batch_size, sampler=SubsetRandomSampler(half), num_workers=workers)
            for half in (range(middle), range(middle, len(dataset_train)))
        )
        self.test_loader = DataLoader(dataset_valid, batch_size, num_workers=workers)
        self._trainer = self._weights_engine(5.0, model_fn=self._forward)
        self._tuner = create_supervised_trainer(
            model,
            self.ctrl_optim,
            loss,
            self.device,
            model_transform=to_contiguous,
            model_fn=self._forward,
            differentiate=self._differentiate,
        )

    def _forward(self, model: nn.Module, x: Any) -> Any:
        self.mutator.reset()
        return model(x)

    def _differentiate(self, backward: Backward, batches: Any) -> Tensor:
        held_out, batch = batches
        logits = list(self.mutator.parameters())
        if self.unrolled:
            return second_order(backward, held_out, logits, batch, self.model, self.optimizer)
        return first_order(backward, held_out, logits, list(self.model.parameters()))

    def train_one_epoch(self, epoch: int) -> None:
        def step(batches: Any) -> tuple:
            tune(batches)
            with learning(list(self.mutator.parameters()), False):
                return train(batches[1])

        self.mutator.train()
        with self._tuner.stepping() as tune, self._trainer.stepping() as train:
            self._run_epoch(epoch, "Step", zip(self.valid_loader, self.train_loader), len(self.train_loader), step)

    def validate_one_epoch(self, epoch: int) -> None:
        self._validate(epoch, self.test_loader)
