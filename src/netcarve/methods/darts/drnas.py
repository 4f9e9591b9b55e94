"""DrNAS (Chen et al., 2021): the mixture weights are drawn from Dirichlet distributions, which are learnt."""

from typing import ClassVar

from torch import Tensor, nn
from torch.distributions import Dirichlet
from torch.nn import functional as F

from netcarve.engine.runtime import seed_torch
from netcarve.engine.snapshots import scratch_random
from netcarve.methods.darts.method import Darts
from netcarve.methods.darts.relaxation import Logits
from netcarve.models.space import Space, Values


class Concentrations(Logits):
    """Adam's weight decay on the logits pulls each concentration towards one."""

    def mean(self, row: Tensor) -> Tensor:
        concentration = F.elu(row) + 1
        return concentration / concentration.sum()

    def mixtures(self) -> dict[str, Tensor]:
        if self.seed is None:
            return super().mixtures()
        device = self.ones.device
        with scratch_random(device):  # every piece of a batch, in every process, draws alike
            seed_torch(self.seed, device)
            rows = zip(self.labels, self.rows)
            return {label: Dirichlet(F.elu(row) + 1, validate_args=False).rsample() for label, row in rows}


class DrNas(Darts):
    defaults: ClassVar[Values] = {"arch_rate": 6e-4}

    @classmethod
    def create_logits(cls, model: nn.Module, space: Space, options: Values) -> Logits:
        return Concentrations(model)
