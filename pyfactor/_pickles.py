"""Keeps pickles readable, wherever inside the package their classes come to live."""

import sys
from importlib import import_module
from types import ModuleType

_API = "eig eigh gen_eig null predicates projections qr schur sectors svd triangular"
# The private modules that pickles of version 0.1.0 name, and where their contents are now.
_MOVED = {
    "_errors": "_core.errors",
    "_options": "_core.options",
    "_truncation": "_core.truncation",
    "_rules.block_values": "_rules.eigh.block_values",
    "_factorizations": "_calls",
    "_factorizations.exponential": "_api.matrix_functions",
    **{
        f"_factorizations.{name}": f"_calls.{name}"
        for name in ("results", "diagonal", "sector_layout", "derivatives")
    },
    **{f"_factorizations.{name}": f"_api.{name}" for name in _API.split()},
}


def keep_readable(package: ModuleType) -> None:
    """Answer to the old private names, and have new pickles name the public `package` alone."""
    for old, new in _MOVED.items():
        sys.modules[f"{package.__name__}.{old}"] = import_module(f"{package.__name__}.{new}")
    for name in package.__all__:
        if callable(public := getattr(package, name)):
            public.__module__ = package.__name__
