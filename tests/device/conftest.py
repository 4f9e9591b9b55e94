import os

import pytest
import torch

if os.environ.get("NETCARVE_TEST_DEVICE") == "sim":
    from simulated_device import DEVICE
else:
    DEVICE = torch.device("cuda:0") if torch.cuda.is_available() else None


@pytest.fixture
def device():
    if DEVICE is None:
        pytest.skip("needs a card; test_simulated.py runs the placement tests without one")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield DEVICE
