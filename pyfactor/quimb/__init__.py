"""quimb's splits of JAX arrays and PyTorch tensors, by pyfactor. This does not import quimb yet."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import product
from typing import Any

from .._api.eig import eig_full
from .._api.eigh import eigh_full, eigh_vals
from .._api.qr import qr_compact
from .._api.svd import left_polar, right_polar, svd_compact
from .._backends import Array
from ._splits import eigh_truncated, qr_stabilized, qr_via_cholesky, svd_truncated
from ._symmray import across_sectors

__all__ = ["register", "unregister"]

Function = Callable[..., Any]

# By autoray's names. quimb's drivers are found there too.
_DRIVERS: dict[str, Function] = {
    "svd_truncated": svd_truncated,
    "svd_via_eig_truncated": svd_truncated,
    "eigh_truncated": eigh_truncated,
    "qr_stabilized": qr_stabilized,
    "qr_via_cholesky": qr_via_cholesky,
    "polar_right": lambda x: _with_no_values(*left_polar(x)),
    "polar_left": lambda x: _with_no_values(*right_polar(x)),
    "isometrize_svd": lambda x: left_polar(x).w,
}
# Each with the keywords that ask for just what ours computes.
_LINALG: dict[str, tuple[Function, dict[str, Any]]] = {
    "linalg.svd": (svd_compact, {"full_matrices": False, "compute_uv": True}),
    "linalg.qr": (qr_compact, {"mode": "reduced"}),
    "linalg.eigh": (eigh_full, {}),
    "linalg.eigvalsh": (eigh_vals, {}),
    "linalg.eig": (eig_full, {}),
}
# quimb runs these truncated SVDs on SciPy alone, and does not look them up in autoray.
_ITERATIVE = ("svds", "isvd", "rsvd", "eigsh")

_BACKENDS = ("jax", "torch")

_replaced: dict[tuple[str, str], Function] = {}  # By backend and name.


def _with_no_values(left: Array, right: Array) -> tuple[Array, None, Array]:
    return left, None, right


def _ours_if_plain(backend: str, name: str, stock: Function, *args: Any, **kwargs: Any) -> Any:
    ours, plain = _LINALG[name]
    if len(args) != 1 or not kwargs.items() <= plain.items():
        return stock(*args, **kwargs)
    (x,), autoray = args, _autoray()
    return ours(x if autoray.infer_backend(x) == backend else autoray.do("array", x, like=backend))


def _is_registered(backend: str) -> bool:
    return (backend, "svd_truncated") in _replaced


def _ours_if_registered(stock: Function) -> Function:
    @wraps(stock)  # quimb reads from the signature which options to pass.
    def driver(x: Any, **options: Any) -> Any:
        return (svd_truncated if _is_registered(_autoray().infer_backend(x)) else stock)(
            x, **options
        )

    return driver


def _set_iterative(wrap: Callable[[Function], Function]) -> None:
    decomp = importlib.import_module("quimb.tensor.decomp")
    for name in _ITERATIVE:
        decomp.register_split_driver(name, sparse=True)(wrap(getattr(decomp, name)))


def _set_sparse(wrap: Callable[[Function], Function]) -> None:
    """symmray has no hook for its joint cut, so this replaces a method that it has from 0.5 on."""
    if [*map(int, importlib.metadata.version("symmray").split(".")[:2])] >= [0, 5]:
        kind = importlib.import_module("symmray.sparse.sparse_array_common").SparseArrayCommon
        kind._split_abelian_dynamic = wrap(inspect.unwrap(kind._split_abelian_dynamic))


def _autoray() -> Any:
    """autoray, once quimb has declared its drivers there."""
    try:
        decomp = importlib.import_module("quimb.tensor.decomp")
    except ImportError as error:
        raise ImportError(
            f"pyfactor.quimb needs quimb, which did not import ({error}); pip install quimb"
        ) from error
    if not hasattr(decomp, "array_split"):
        raise ImportError("pyfactor.quimb needs a newer quimb; pip install 'quimb>=1.16'")
    return importlib.import_module("autoray")


def register(backends: str | Sequence[str] = ("jax",)) -> None:
    """Make quimb factor the arrays of `backends` with pyfactor, in this whole process.

    The `backends` are `"jax"`, `"torch"` or both, and add to those of an earlier call. This
    replaces the split methods that rest on an SVD, QR, `eigh` or polar form, and autoray's `linalg`
    factorizations. Other arrays, and functions that `jax.jit` has already compiled, are not
    affected.

    >>> pf.quimb.register(backends=("jax", "torch"))  # doctest: +SKIP
    """
    backends = (backends,) if isinstance(backends, str) else tuple(backends)
    if not backends or any(backend not in _BACKENDS for backend in backends):
        raise ValueError(f"register: backends must be some of {_BACKENDS}, got {backends!r}")
    autoray = _autoray()
    # All are looked up first, so that a library that does not import leaves nothing half done.
    found = {key: autoray.get_lib_fn(*key) for key in product(backends, (*_DRIVERS, *_LINALG))}
    for (backend, name), current in found.items():
        stock = _replaced.setdefault((backend, name), current)
        ours = _DRIVERS.get(name) or partial(_ours_if_plain, backend, name, stock)
        autoray.register_function(backend, name, ours)
    _set_iterative(_ours_if_registered)
    if importlib.util.find_spec("symmray"):
        _set_sparse(lambda stock: across_sectors(stock, _is_registered))


def unregister() -> None:
    """Put back what `register` replaced, if it replaced anything.

    >>> pf.quimb.unregister()
    """
    if _replaced:
        _set_iterative(lambda stock: stock)
        if "symmray" in sys.modules:
            _set_sparse(lambda stock: stock)
    while _replaced:
        key, stock = _replaced.popitem()
        _autoray().register_function(*key, stock)
