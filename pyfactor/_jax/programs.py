"""`jax.jit` for functions whose static arguments may be new at every call."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax

# A filter or a tolerance that keeps changing would fill JAX's own cache, which holds thousands of
# programs. Each maps memory in many pieces, and Linux ends a process at 65530 of those.
MOST_KEPT = 512
# The programs of an operator are large, and without `jit` they are new at every call.
_MOST_TRANSIENT = 8


def _jitted(fn: Callable[..., Any], *static: Any) -> Callable[..., Any]:
    return jax.jit(partial(fn, *static))


_lasting, _transient = (lru_cache(maxsize=n)(_jitted) for n in (MOST_KEPT, _MOST_TRANSIENT))


def specialised(fn: Callable[..., Any], *static: Any) -> Callable[..., Any]:
    """`fn` with its first arguments fixed. Its programs, for all shapes, go when it does."""
    chain = getattr(getattr(fn, "owner", fn), "chain", None)
    return (_lasting if chain is None or chain.is_dense else _transient)(fn, *static)
