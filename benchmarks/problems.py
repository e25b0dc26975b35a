"""The matrices and losses of the benchmark, for pyfactor and for its peers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pyfactor as pf

Array = Any
OURS = "pyfactor"


@dataclass
class Problem:
    """Each contender maps the arguments to `(value, gradient)`, or `((value, aux), gradient)`.

    `accuracy` takes what ours returned, and returns errors by name.
    """

    arguments: tuple[Array, ...]
    contenders: dict[str, Callable[..., Any]]
    torch_loss: Callable[..., Any] | None = None
    accuracy: Callable[..., dict[str, Array]] | None = None
    references: dict[str, Callable[..., Any]] = field(default_factory=dict)  # Run, but not timed.
    torch_iterative: Callable[..., Any] | None = (
        None  # A loss whose first argument sets its effort.
    )


def adjoint(x: Array) -> Array:
    return x.conj().swapaxes(-1, -2)


def gaussian(shape: tuple[int, ...], dtype: str, seed: int) -> Array:
    if np.prod(shape) > 2**24:
        return jax.random.normal(jax.random.key(seed), shape, dtype)
    # Drawn on the host, which saves compiling a generator for every shape.
    parts = np.random.default_rng(seed).standard_normal((2, *shape))
    return jnp.asarray((parts[0] + 1j * parts[1] if "complex" in dtype else parts[0]).astype(dtype))


@lru_cache(maxsize=2)
def _unitary(n: int, is_complex: bool, seed: int) -> Array:
    return jnp.linalg.qr(gaussian((n, n), "complex128" if is_complex else "float64", seed))[0]


def matrix(shape: tuple[int, ...], spectrum: str, dtype: str, hermitian: bool = False) -> Array:
    """`spectrum` is "Gaussian", "graded", "rank n/4", or a power of the index such as "j^-3"."""
    n = shape[-1]
    if spectrum == "Gaussian":
        a = gaussian(shape, dtype, 0)
        return a + adjoint(a) if hermitian else a
    if spectrum == "graded":
        values = np.logspace(0, -12 if np.finfo(dtype).bits == 64 else -3, n)
    elif spectrum == "rank n/4":
        values = np.where(np.arange(n) < n // 4, np.linspace(1, 0.1, n), 0)
    else:
        values = np.arange(1.0, n + 1) ** float(spectrum.removeprefix("j^"))
    u = _unitary(n, "complex" in dtype, 1)
    if hermitian:
        return ((u * (values * (-1) ** np.arange(n))) @ adjoint(u)).astype(dtype)
    return ((u * values) @ adjoint(_unitary(n, "complex" in dtype, 2))).astype(dtype)


def _inner(w: Array, x: Array) -> Array:
    return (w.conj() * x).real.sum()


def _compose(u: Array, s: Array, vh: Array) -> Array:
    return (u * s[..., None, :]) @ vh


def _distance(x: Array, y: Array) -> Array:
    norm = partial(jnp.linalg.norm, axis=(-2, -1))
    return jnp.max(norm(x - y) / norm(y))


def _orthogonality(x: Array) -> Array:
    return jnp.abs(adjoint(x) @ x - jnp.eye(x.shape[-1])).max()


def _differentiated(loss: Callable[..., Any]) -> Callable[..., Any]:
    return jax.value_and_grad(loss, has_aux=True)


def _torch() -> Any:
    import torch

    return torch.linalg


def _polar_svd(a: Array, full_matrices: bool = False) -> tuple[Array, ...]:
    """cuSOLVER's gesvdp, the fastest driver that JAX has for a large matrix."""
    polar = jax.lax.linalg.SvdAlgorithm.POLAR
    return tuple(jax.lax.linalg.svd(a, full_matrices=full_matrices, algorithm=polar))


def full_svd(shape: tuple[int, ...], spectrum: str, dtype: str, algs: tuple[str, ...]) -> Problem:
    """The loss is `⟨W, u s vh⟩`, whose gradient is `W`."""

    def loss(factor: Callable[..., Any], a: Array, w: Array) -> Any:
        factors = tuple(factor(a))
        return _inner(w, _compose(*factors)), factors

    def accuracy(result: Any, _: Any, a: Array, w: Array) -> dict[str, Array]:
        (_, (u, s, vh)), gradient = result
        return {
            "residual": _distance(_compose(u, s, vh), a),
            "orthogonality": jnp.maximum(_orthogonality(u), _orthogonality(adjoint(vh))),
            "gradient": _distance(gradient, w.conj()),
        }

    factors = {OURS: pf.svd_compact, "jax": partial(jnp.linalg.svd, full_matrices=False)}
    factors["jax: gpu polar"] = _polar_svd
    factors |= {alg: partial(pf.svd_compact, alg=alg) for alg in algs}
    return Problem(
        (matrix(shape, spectrum, dtype), gaussian(shape, dtype, 3)),
        {name: _differentiated(partial(loss, f)) for name, f in factors.items()},
        lambda a, w: loss(partial(_torch().svd, full_matrices=False), a, w)[0],
        accuracy,
    )


def root(n: int, dtype: str) -> Problem:
    """The loss is `⟨W, x x⟩`, whose gradient is `W`. The eigenvalues fill the disk |w − 2| < 1."""

    def loss(a: Array, w: Array) -> Any:
        x = pf.squareroot(a)
        return _inner(w, x @ x), x

    def accuracy(result: Any, _: Any, a: Array, w: Array) -> dict[str, Array]:
        (_, x), gradient = result
        return {"residual": _distance(x @ x, a), "gradient": _distance(gradient, w.conj())}

    a = gaussian((n, n), dtype, 0)
    a = a / jnp.linalg.norm(a) * n**0.5 + 2 * jnp.eye(n, dtype=dtype)
    return Problem((a, gaussian((n, n), dtype, 3)), {OURS: _differentiated(loss)}, None, accuracy)


def full_qr(shape: tuple[int, ...], spectrum: str, dtype: str, algs: tuple[str, ...]) -> Problem:
    """The loss weighs the squared entries of both factors, so it ignores the peers' signs."""

    def loss(factor: Callable[..., Any], a: Array, w: Array) -> Any:
        q, r = factor(a)
        weights = w[..., : r.shape[-2], :] / a.shape[-2]
        return _inner(w, q * q.conj()) + _inner(weights, r * r.conj()), (q, r)

    def accuracy(result: Any, references: Any, a: Array, w: Array) -> dict[str, Array]:
        (_, (q, r)), gradient = result
        return {
            "residual": _distance(q @ r, a),
            "orthogonality": _orthogonality(q),
            "gradient": _distance(gradient, references["jax"][1]),
        }

    factors = {OURS: pf.qr_compact, "jax": jnp.linalg.qr}
    factors |= {alg: partial(pf.qr_compact, alg=alg) for alg in algs}
    contenders = {name: _differentiated(partial(loss, f)) for name, f in factors.items()}
    return Problem(
        (matrix(shape, spectrum, dtype), gaussian(shape, dtype, 3)),
        contenders,
        lambda a, w: loss(_torch().qr, a, w)[0],
        accuracy,
        {"jax": contenders["jax"]},
    )


def full_eigh(shape: tuple[int, ...], spectrum: str, dtype: str, algs: tuple[str, ...]) -> Problem:
    """The loss is `⟨W, v w vᴴ⟩`, whose gradient is the Hermitian part of `W`."""

    def loss(factor: Callable[..., Any], a: Array, w: Array) -> Any:
        values, v = factor(a)
        return _inner(w, _compose(v, values, adjoint(v))), (values, v)

    def accuracy(result: Any, _: Any, a: Array, w: Array) -> dict[str, Array]:
        (_, (values, v)), gradient = result
        return {
            "residual": _distance(_compose(v, values, adjoint(v)), a),
            "orthogonality": _orthogonality(v),
            "gradient": _distance(gradient, (w + adjoint(w)).conj() / 2),
        }

    factors = {OURS: pf.eigh_full, "jax": jnp.linalg.eigh}
    return Problem(
        (matrix(shape, spectrum, dtype, hermitian=True), gaussian(shape, dtype, 3)),
        {name: _differentiated(partial(loss, f)) for name, f in factors.items()},
        lambda a, w: loss(_torch().eigh, a, w)[0],
        accuracy,
    )


def _truncated_svd(linalg: Any, a: Array, k: int) -> tuple[Array, Array]:
    u, s, vh = linalg.svd(a, full_matrices=False)
    return u[:, :k] * s[:k], vh[:k]


def _truncated_eigh(linalg: Any, a: Array, k: int) -> tuple[Array, Array]:
    w, v = linalg.eigh(a)
    largest = (-abs(w)).argsort()[:k]
    return v[:, largest] * w[largest], adjoint(v[:, largest])


def truncated(
    name: str,
    n: int,
    k: int,
    spectrum: str,
    dtype: str,
    algs: tuple[str, ...],
    compare: bool = True,
) -> Problem:
    """The loss is `⟨W, A_k⟩` for the best rank-k approximation. `compare` runs the full route."""
    hermitian = name == "eigh_subspace"

    def ours(alg: str, a: Array, w: Array) -> Any:
        if hermitian:
            p, b, info = pf.eigh_subspace(a, k, alg=alg)
            left, right = p @ b, adjoint(p)
        else:
            u, s, right, info = pf.svd_trunc(a, k, alg=alg)
            left = u * s
        return _inner(w @ adjoint(right), left), (left, right, info.products)

    def peer(linalg: Any, a: Array, w: Array) -> Array:
        left, right = (_truncated_eigh if hermitian else _truncated_svd)(linalg, a, k)
        return _inner(w @ adjoint(right), left)

    def randomized(iterations: int, a: Array, w: Array) -> Array:
        import torch

        torch.manual_seed(0)
        u, s, v = torch.svd_lowrank(a, q=2 * k, niter=iterations)
        return _inner(w @ v[:, :k], u[:, :k] * s[:k])

    def accuracy(result: Any, references: Any, a: Array, w: Array) -> dict[str, Array]:
        (_, (left, right, products)), gradient = result
        errors = {
            "residual": jnp.linalg.norm(a @ adjoint(right) - left) / jnp.linalg.norm(a),
            "orthogonality": _orthogonality(adjoint(right)),
            "products": products,
        }
        if compare:
            errors["gradient"] = _distance(gradient, references["full"][1])
        return errors

    contenders = {alg: _differentiated(partial(ours, alg)) for alg in ("auto", *algs)}
    contenders = {OURS: contenders.pop("auto"), **contenders}
    contenders["jax"] = jax.value_and_grad(partial(peer, jnp.linalg))
    if not hermitian:
        polar = SimpleNamespace(svd=_polar_svd)
        contenders["jax: gpu polar"] = jax.value_and_grad(partial(peer, polar))
    full = contenders.get("full") or _differentiated(partial(ours, "full"))
    return Problem(
        (matrix((n, n), spectrum, dtype, hermitian), gaussian((n, n), dtype, 3)),
        contenders,
        lambda a, w: peer(_torch(), a, w),
        accuracy,
        {"full": full} if compare else {},
        randomized if compare and not hermitian else None,
    )


def kernels(rows: int, columns: int, dtype: str = "float64") -> Problem:
    """The vendor kernels that the routes are made of, on one shape."""
    tall = gaussian((rows, columns), dtype, 0)
    gram = adjoint(tall) @ tall
    triangle = jnp.linalg.cholesky(gram + jnp.eye(columns, dtype=dtype)).T
    square = gaussian((rows, rows), dtype, 4)
    contenders = {
        "product": lambda a, x, g, t: a @ x,
        "20 products": lambda a, x, g, t: jax.lax.fori_loop(0, 20, lambda _, y: a @ y / rows, x),
        "eigh": lambda a, x, g, t: jnp.linalg.eigh(g),
        "cholesky": lambda a, x, g, t: jnp.linalg.cholesky(g),
        "trsm": lambda a, x, g, t: jax.lax.linalg.triangular_solve(t, x),
        "householder": lambda a, x, g, t: jnp.linalg.qr(x),
    }
    return Problem((square, tall, gram, triangle), contenders)
