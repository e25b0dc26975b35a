"""Notices when a variable that a user's function reads has been set again.

An eager library calls the function again for a derivative, long after the forward pass. By then
the variable of a loop holds its last value, and the derivative would be that of another function.
"""

import dis
from collections.abc import Callable
from functools import lru_cache
from numbers import Number
from types import CodeType, FunctionType
from typing import Any


@lru_cache(maxsize=256)
def _only_read(code: CodeType) -> frozenset[str]:
    """The outer variables that it reads. One that it sets itself, such as a counter, may change."""

    def names(*kinds: str) -> frozenset[str]:
        return frozenset(x.argval for x in dis.get_instructions(code) if x.opname in kinds)

    return names("LOAD_GLOBAL", "LOAD_DEREF") - names("STORE_GLOBAL", "STORE_DEREF")


def _variables(f: FunctionType) -> dict[str, Any]:
    cells = dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
    found = {}
    for name in _only_read(f.__code__) - set(f.__code__.co_cellvars):
        try:
            found[name] = cells[name].cell_contents if name in cells else f.__globals__[name]
        except (KeyError, ValueError):  # A builtin, or not yet set.
            continue
    return found


def pinned(what: str, f: Callable[..., Any]) -> Callable[[], None]:
    """A check that the variables of `f` are still what they are now."""
    if not isinstance(f, FunctionType):
        return lambda: None
    before = _variables(f)

    def require_unchanged() -> None:
        for name, now in _variables(f).items():
            then = before.get(name, now)
            if now is not then and not (
                isinstance(now, Number) and isinstance(then, Number) and now == then
            ):
                raise RuntimeError(
                    f"{what} has changed since the forward pass: it reads {name!r}, which was set "
                    "again, as in a loop. Pass that among the params"
                )

    return require_unchanged
