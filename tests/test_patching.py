import pytest
from torch import nn

from netcarve.patching import patch_forward


@pytest.mark.parametrize(("repatch", "expected"), [(False, "outer"), (True, "inner")])
def test_a_patched_module_is_skipped_or_patched_again(repatch, expected):
    patched, fresh = nn.Identity(), nn.Identity()
    with patch_forward({patched: lambda x: "outer"}):
        with patch_forward(dict.fromkeys([patched, fresh], lambda x: "inner"), repatch=repatch):
            assert (patched(0), fresh(0)) == (expected, "inner")
        assert (patched(0), fresh(0)) == ("outer", 0)
    assert "forward" not in vars(patched) and "forward" not in vars(fresh)


def test_a_module_can_stand_in_and_an_error_undoes_the_patch():
    module = nn.Identity()
    with pytest.raises(KeyError), patch_forward({module: nn.ReLU()}):
        assert not list(module.children())
        raise KeyError
    assert module(-1) == -1
