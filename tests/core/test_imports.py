import sys
from types import ModuleType

from splitfl.core import imports


def test_bitsandbytes_cannot_ask_the_hub_for_a_kernel_though_transformers_has_loaded_that_package(
    tmp_path, monkeypatch
):
    (tmp_path / "bitsandbytes.py").write_text("try:\n    import kernels\nexcept ImportError:\n    kernels = None\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    loaded = ModuleType("kernels")
    monkeypatch.setitem(sys.modules, "kernels", loaded)
    assert imports._bitsandbytes.__wrapped__().kernels is None
    assert sys.modules["kernels"] is loaded
