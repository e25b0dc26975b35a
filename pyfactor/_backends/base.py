"""What the formulas need from an array library, beyond its NumPy-like namespace."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import reduce
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .._core.errors import NoKernelError
from .._core.libraries import Array as Array
from .._core.libraries import Library
from .._core.matrix import adjoint, identity
from .._core.warnings import Finding, report
from .device import Device

T = TypeVar("T")
Solver: TypeAlias = Callable[[Any], tuple[Any, Any]]

# Up to this size cuSOLVER factors a whole batch in one Jacobi kernel.
BATCHED_JACOBI_SIZE = 32


def complex_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.result_type(dtype, np.complex64)


def no_kernel(routine: str, device: Device) -> NoKernelError:
    return NoKernelError(
        f"{routine} has no {device.label} kernel. Move the array to the host first: "
        "jax.device_put(a, jax.devices('cpu')[0]) for JAX, outside jit, a.cpu() for PyTorch, or "
        "a.get() for CuPy"
    )


def _from_bytes(xp: Any, data: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    return xp.asarray(np.frombuffer(data, dtype).reshape(shape))


class Backend(Library, ABC):
    """Vendor kernels and control flow. Every kernel takes leading batch axes.

    The control flow that is defined here is plain Python; a tracing backend overrides it.
    """

    device: Device
    can_raise = True  # False where our code only builds a program. A failure is then NaN.
    differentiates = False  # Whether the library takes derivatives of its own; see `Runner`.
    mutable = True  # Whether a user can write to an array that we have kept for later.

    @property
    def is_last_order(self) -> bool:
        """Whether nothing will differentiate the formulas that run on this backend."""
        return not self.differentiates

    @abstractmethod
    def svd(self, a: Array, driver: str) -> tuple[Array, Array, Array]:
        """The compact SVD by one of `device.svd_drivers`; NaN where that fails."""

    @abstractmethod
    def singular_values(self, a: Array, driver: str) -> Array:
        """As `svd`, without the vectors."""

    @abstractmethod
    def eigh(self, a: Array) -> tuple[Array, Array]:
        """Ascending values and the vectors of a Hermitian matrix; NaN where that fails."""

    def hermitian_values(self, a: Array) -> Array:
        return self.eigh(a)[0]

    @abstractmethod
    def eig(self, a: Array) -> tuple[Array, Array]:
        """Complex values and unit right vectors, in no particular order; NaN where that fails."""

    def general_values(self, a: Array) -> Array:
        return self.eig(a)[0]

    @abstractmethod
    def householder_qr(self, a: Array) -> tuple[Array, Array]:
        """The compact QR, with any signs on the diagonal."""

    def complete_qr(self, a: Array) -> tuple[Array, Array]:
        """As `householder_qr`, with a square Q."""
        return self.xp.linalg.qr(a, mode="complete")

    def pivoted_qr(self, a: Array) -> tuple[Array, Array, Array]:
        """`householder_qr` of `a[:, columns]`, and those `columns`, by geqp3."""
        raise no_kernel("geqp3", self.device)

    def schur(self, a: Array) -> tuple[Array, Array]:
        """The complex `t, z`, in no particular order; NaN where that fails."""
        raise no_kernel("the Schur form (schur_full, schur_vals)", self.device)

    def reorder_schur(self, t: Array, z: Array, order: Array) -> tuple[Array, Array]:
        """The Schur form whose diagonal is `diag(t)[order]`, exactly."""
        raise no_kernel("the Schur form (schur_full, schur_vals)", self.device)

    def generalized_eig(self, a: Array, b: Array, vectors: bool) -> tuple[Array, Array, Array]:
        """Complex `α, β, v` with `β a v = α b v`, in any order and norm, as `required`.

        Without `vectors`, `v` has no columns.
        """
        raise no_kernel("the generalized eigenproblem (gen_eig_full, gen_eig_vals)", self.device)

    @abstractmethod
    def cholesky(self, a: Array) -> Array:
        """The lower factor; NaN where `a` is not positive definite."""

    @abstractmethod
    def lu(self, a: Array) -> tuple[Array, Array]:
        """`packed, rows` with `a[rows] = L U`, and L's unit diagonal left out."""

    @abstractmethod
    def solve_triangular(
        self, t: Array, b: Array, *, side: str = "left", lower: bool = False, adjoint: bool = False
    ) -> Array:
        """The one triangular solve, by trsm. `t` and `b` share their batch shape and dtype."""

    def shifted_gram(self, x: Array, scale: Array, shift: Array) -> Array:
        """`scale·xᴴx + shift·I`, as one gemm, for real `steering` numbers. `x` is not empty."""
        return scale * (adjoint(x) @ x) + shift * identity(x.shape[-1], x)

    def required(self, routine: str, result: tuple[Array, ...], good: Array) -> tuple[Array, ...]:
        """`result`, which no fallback can mend. A matrix that is not `good` is an error.

        A compiled program cannot raise, so there all of that matrix's result is NaN.
        """
        if not self.can_raise:
            masks = (good.reshape(good.shape + (1,) * (x.ndim - good.ndim)) for x in result)
            return tuple(self.xp.where(m, x, np.nan) for m, x in zip(masks, result, strict=True))
        if self.any(~good):
            first = [int(index) for index in self.xp.argwhere(~good)[0]] if good.ndim else None
            which = f" on matrix {first} of the batch" if first else ""
            raise np.linalg.LinAlgError(f"{routine} did not converge{which}")
        return result

    @abstractmethod
    def arithmetic(self, like: Array) -> AbstractContextManager[Any]:
        """The settings under which our formulas run on arrays like `like`."""

    def is_symbolic(self, x: Array) -> bool:
        """Whether a transformation of the array library is following `x`."""
        return False

    def away_from_host(self, x: Array) -> str | None:
        """Where `x` lives, if that is known and is not the CPU."""
        return "a GPU" if self.device.accelerator else None

    def likely_device(self, x: Array) -> Device:
        """Where work on `x` will probably run. Only speed may depend on it."""
        return self.device

    def by_rows(self) -> "Backend":
        """This backend, with triangular solves that leave an operand's sharded rows in place."""
        return self

    def row_blocks(self, x: Array) -> Array:
        """`x` as `[..., blocks, rows, columns]`, so that no block of rows spans two devices."""
        return x[..., None, :, :]

    def on_device(self, route: Callable[..., T], *arrays: Array) -> T:
        """`route(backend, *arrays)`, with a backend that knows its device, and no derivative.

        `route` is hashable, and all its arguments and results share their batch axes.
        """
        return route(self, *arrays)

    def constant(self, x: T) -> T:
        """`x`, hidden from higher derivatives."""
        return x

    def barrier(self, x: T) -> T:
        """`x`, which a compiled program for a GPU holds in arrays of its own before it goes on."""
        return x

    def table(self, x: Array) -> Array:
        """A small NumPy array that depends on shapes alone. To send it to a GPU is a wait."""
        if not self.device.eager:
            return self.xp.asarray(x)
        return self.fixed(_from_bytes, x.tobytes(), x.dtype, x.shape)

    def steering(self, x: Array) -> Array:
        """The few numbers `x`, moved to where arithmetic on them is cheapest. No derivative.

        That is NumPy if each operation on the device would cost a launch of its own. So compute
        with `namespace(x)`, and bring results back with `xp.asarray`.
        """
        return self.xp.asarray(x)

    def steering_all(self, *arrays: Array) -> list[Array]:
        """`steering` of each real array or mask. A GPU is waited for only once."""
        if not self.device.eager:
            return [*map(self.steering, arrays)]
        flat = self.steering(self.xp.concatenate([x.ravel() for x in arrays], axis=0))
        stops = zip(arrays, accumulate(x.size for x in arrays), strict=True)
        return [flat[stop - x.size : stop].reshape(x.shape).astype(x.dtype) for x, stop in stops]

    def any(self, flags: Array) -> Array:
        """One `steering` flag for the whole batch, fit for `cond` and `while_loop`."""
        return self.steering(flags.any() if flags.ndim else flags)

    def cond(self, flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
        return if_true() if flag else if_false()

    def while_loop(self, proceed: Callable[[T], Array], step: Callable[[T], T], state: T) -> T:
        while proceed(state):
            state = step(state)
        return state

    def do_while(self, step: Callable[[T], tuple[Array, T]], state: T, most: int) -> T:
        """Take one `step`, and up to `most` in all while the flag that it returns holds."""

        def counted(carried: tuple[Array, Array, T]) -> tuple[Array, Array, T]:
            _, count, state = carried
            again, state = step(state)
            return again & (count < most), count + 1, state

        start = np.True_, 1, state
        # Inside the loop the first step is compiled only once, but a GPU would wait for its flag.
        start = counted(start) if self.device.accelerator else start
        return self.while_loop(lambda carried: carried[0], counted, start)[2]

    def repeat(self, count: int | Array, step: Callable[[Any, T], T], state: T) -> T:
        for index in range(int(count)):
            state = step(index, state)
        return state

    # The next three serve a buffer of rows that a loop fills. `start` is a `steering` number.
    def rows(self, x: Array, start: Array, count: int) -> Array:
        return x[..., start : start + count, :]

    def first_rows(self, x: Array, stop: Array) -> Array:
        """The rows before `stop`. A compiled program takes all, so the others must be zero."""
        return x[..., :stop, :]

    def with_rows(self, x: Array, start: Array, rows: Array) -> Array:
        """`x` with these `rows` from `start` on. It may be overwritten."""
        x[..., start : start + rows.shape[-2], :] = rows
        return x

    def linear_solve(
        self, operator: Callable[[T], T], rhs: T, solve: Solver, adjoint_solve: Solver | None = None
    ) -> tuple[T, Any]:
        """`solve(rhs)`: the solution of `operator(x) = rhs`, and a report on it.

        Higher derivatives see `operator` alone, so `solve` may loop and use constants. The
        operator is complex-linear, and Hermitian unless `adjoint_solve` is given.
        """
        return solve(rhs)

    def next_order(self, linear: Callable[..., T], like: T, zero: Array, *arrays: Any) -> T:
        """`linear(zero, *arrays)`, shaped as `like`, where `zero` is 0 but its derivative is not.

        It is the next term of a Taylor series: it costs nothing until it is differentiated, which
        it can be once.
        """
        return self.xp.zeros_like(like)

    def jvp(self, fn: Callable[[T], Array], x: T, dx: T) -> Array:
        """The derivative of the user's own code, where the array library can take it."""
        raise NotImplementedError

    def vjp(self, fn: Callable[[T], Array], x: T, cotangent: Array) -> T:
        """The adjoint of `jvp` for the inner product `Re⟨x, y⟩`."""
        raise NotImplementedError

    def warn(self, findings: Sequence[Finding], site: Array) -> None:
        """Raise the warnings that are due, at the `call_site` of that number."""
        if findings and self.raised(findings):
            on_host = ([np.asarray(x.tolist(), x.dtype) for x in f.numbers] for f in findings)
            report(findings, on_host, int(site))

    def raised(self, findings: Sequence[Finding]) -> Array:
        """One flag for all the findings, since a GPU must wait for each that is read."""
        flags: dict[tuple[int, ...], Array] = {}
        for found in findings:
            shape = found.raised.shape
            flags[shape] = flags[shape] | found.raised if shape in flags else found.raised
        return reduce(operator.or_, (x.any() if x.ndim else x for x in flags.values()))
