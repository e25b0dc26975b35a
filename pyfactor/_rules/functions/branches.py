"""Where the principal branch of a root or a logarithm does not exist, or has no derivative."""

from typing import NamedTuple

import numpy as np

from ..._backends import Array, Backend
from ..._core.errors import DegeneracyWarning
from ..._core.warnings import Finding, Problem

NEGATIVE = Problem(
    "no_principal_branch",
    DegeneracyWarning,
    "there is no principal branch, since an eigenvalue lies on the negative real axis, as far as "
    "rounding can tell. If the matrix is real, pass a.astype(complex). For a whole power, pass a "
    "Python int, which under jit must be static.",
)
SINGULAR = Problem(
    "no_principal_branch",
    DegeneracyWarning,
    "the matrix is singular, and this function has no limit at zero. Add a multiple of the "
    "identity.",
)
NILPOTENT = Problem(
    "no_principal_branch",
    DegeneracyWarning,
    "the eigenvalue zero belongs to a Jordan block, as far as rounding can tell, so the result "
    "would hold the slope of this function at zero. Add a multiple of the identity.",
)
AT_ZERO = Problem(
    "branch_point",
    DegeneracyWarning,
    "an eigenvalue is zero, where a root has no derivative. Add a multiple of the identity. If "
    "the matrix is Hermitian and its zeros stay zero, use eigh_function with an f that is flat "
    "around them.",
)
ON_CUT = Problem(
    "branch_cut",
    DegeneracyWarning,
    "an eigenvalue lies on the negative real axis, where this function jumps. The derivative is "
    "that from above the axis. Multiply the matrix by a phase that turns its eigenvalues off it.",
)


def require_finite_exponent(backend: Backend, name: str, p: Array = None) -> None:
    if p is not None and backend.can_raise and backend.any(~backend.xp.isfinite(p)):
        raise ValueError(f"{name}: p holds NaN or infinity")


class Flaws(NamedTuple):
    """Flags for each matrix. The first three leave no result, and the others no derivative."""

    negative: Array
    singular: Array
    nilpotent: Array
    at_zero: Array
    on_cut: Array

    def infinite_at_zero(self, where: Array) -> "Flaws":
        """For a function that is so, in the matrices `where` that holds."""
        singular = self.at_zero & where
        negative, nilpotent = self.negative & ~singular, self.nilpotent & ~singular
        return self._replace(negative=negative, singular=singular, nilpotent=nilpotent)

    def of_result(self, name: str) -> list[Finding]:
        pairs = zip((NEGATIVE, SINGULAR, NILPOTENT), self, strict=False)
        return [Finding.certain(name, problem, flag, flag) for problem, flag in pairs]

    def of_derivative(self, name: str, moves: Array = True) -> list[Finding]:
        exists = ~(self.negative | self.singular | self.nilpotent) & moves
        pairs = (AT_ZERO, self.at_zero & exists), (ON_CUT, self.on_cut & exists)
        return [Finding.certain(name, problem, flag, flag) for problem, flag in pairs]

    def enforced(self, backend: Backend, name: str, x: Array) -> Array:
        """`x`, if it exists. Otherwise an error or, in a compiled program, NaN for that matrix."""
        missing = self.negative | self.singular | self.nilpotent
        if backend.can_raise and backend.any(missing):
            found = next(found for found in self.of_result(name) if found.raised.any())
            first = backend.xp.argwhere(found.raised)[0].tolist() if missing.ndim else None
            where = f" in matrix {first} of the batch," if first else ""
            raise np.linalg.LinAlgError(f"{name}:{where} {found.problem.text}")
        return backend.required(name, (x,), ~missing)[0]
