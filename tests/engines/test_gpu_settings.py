from types import SimpleNamespace

import torch

from splitfl.engines.torch import gpu


def test_no_language_that_pytorch_compiles_kernels_in_stays_on(monkeypatch):
    """PyTorch's CPU build has no Triton, so that is only said to be there."""
    native = torch.backends.python_native
    monkeypatch.setattr(
        torch.backends, "python_native", SimpleNamespace(available_dsls=["triton"], triton=native.triton)
    )
    assert native.triton.enabled
    try:
        gpu._compile_nothing()
        assert not native.triton.enabled
    finally:
        native.triton.enabled = True
