"""All that knows PyTorch. Importing this plugs it in, but PyTorch itself waits for a tensor."""

import sys
from functools import cache
from typing import Any

from .._backends import Array, Backend
from .._core.libraries import PLUG_INS, PlugIn


@cache
def _backend_on(device: Any) -> Backend:
    from . import runner  # noqa: F401 (it registers itself)
    from .backend import TorchBackend

    return TorchBackend.on(device)


class _Torch(PlugIn):
    def owns(self, x: object) -> bool:
        tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        return isinstance(x, tensor) or type(x).__module__ == f"{__name__}.array"

    def array_for(self, dtype: Any) -> Array:
        torch: Any = sys.modules.get("torch")
        return (
            torch.zeros((), dtype=dtype) if isinstance(dtype, getattr(torch, "dtype", ())) else None
        )

    def library(self, x: Array) -> Backend:
        return _backend_on(x.device)


PLUG_INS.append(_Torch())
