from pathlib import Path

import pytest
import torch.utils.backend_registration
from support import python


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend")
    or torch.cuda.is_available(),
    reason="needs PyTorch's Python backends, and is no use beside a real card",
)
@pytest.mark.parametrize("name", ["test_placement.py", "test_faults.py"])
def test_on_a_simulated_device(name):
    environment = {"NETCARVE_TEST_DEVICE": "sim", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = python("-m", "pytest", "-q", Path(__file__).with_name(name), env=environment)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
