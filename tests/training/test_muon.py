import copy

import pytest
import torch
from torch import nn

from netcarve.space import Conv2d, LayerChoice, ValueChoice, activate
from netcarve.training.muon import Muon, orthogonalise


@pytest.mark.parametrize("shape", [(8, 72), (40, 9), (16, 16)])
def test_orthogonalise_is_the_quintic_on_the_singular_values(shape):
    u, s, v = torch.linalg.svd(matrix := torch.randn(2, *shape), full_matrices=False)
    s = s / s.norm(dim=1, keepdim=True)
    for _ in range(4):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    torch.testing.assert_close(orthogonalise(matrix), u * s[:, None] @ v, atol=2e-3, rtol=0)


def test_muon_moves_only_the_live_part_and_keeps_its_norm():
    model = LayerChoice([Conv2d(3, ValueChoice([4, 8], "width"), 3, bias=False), nn.Conv2d(3, 4, 3)], "op")
    model.norm = nn.BatchNorm2d(4, affine=False)
    optimizer, (weight, *others) = Muon(model), model.parameters()
    for group in optimizer.param_groups:
        group["lr"] = 0.1
    for path in ({"op": 1, "width": 8}, {"op": 0, "width": 8}, {"op": 0, "width": 4}):
        before, others_before = weight.detach().clone(), copy.deepcopy(others)
        activate(model, path)
        optimizer.zero_grad()
        model(torch.randn(2, 3, 5, 5)).mul(10).sin().sum().backward()
        optimizer.step()
    assert torch.equal(weight[4:], before[4:]) and all(map(torch.equal, others, others_before))
    torch.testing.assert_close(weight[:4].norm(), before[:4].norm())
    assert ((weight - before).norm() / before[:4].norm()).item() == pytest.approx(0.1, rel=0.15)
