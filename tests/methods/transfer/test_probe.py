"""The linear probe."""

import pytest
import torch

from netcarve.methods.transfer.probe import ridge
from netcarve.tasks import Classification


def test_the_probe_equals_leaving_each_picture_out(monkeypatch):
    monkeypatch.setattr("netcarve.methods.transfer.probe._PENALTIES", [0.5])
    x, labels, counts = torch.randn(12, 4).double(), torch.arange(12) % 3, torch.arange(1, 13)
    y, shares = torch.eye(3).double()[labels], counts.double() / counts.sum()
    penalty = 0.5 * (shares @ (x - shares @ x).square()).mean() * torch.diag(torch.tensor([1.0, 1, 1, 1, 0]))
    ones = torch.cat([x, torch.ones(12, 1)], 1)

    def fit(shares):
        return torch.linalg.solve(ones.T @ (shares[:, None] * ones) + penalty, ones.T @ (shares[:, None] * y))

    left_out = torch.stack([ones[i] @ fit(shares * (torch.arange(12) != i)) for i in range(12)])
    found = ridge(x, labels, counts, Classification("abc"))
    assert found.error == pytest.approx(float(shares @ (left_out - y).square().sum(1)), 1e-4)
    torch.testing.assert_close(x.float() @ found.weight.T + found.bias, 6 * (ones @ fit(shares)).float())
