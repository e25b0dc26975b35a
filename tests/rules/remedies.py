"""What a user writes after reading a warning, and the same quantity without pyfactor.

Compiling is the whole cost. So a `Remedy` is compiled once for each mode, shape and dtype, and
serves every message that recommends it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import pyfactor as pf
from tests.support.helpers import adjoint, assert_close, gaussian, inner, slope

NO_ZEROS = pf.trunctol(rtol=1e-13)  # The cutoff that the messages name in float64.


@cache
def program(f, mode):
    """`f` itself, or a derivative of `Re⟨weight, f(a)⟩` along `da`, of `a, da, weight`."""

    def loss(a, weight):
        return jnp.vdot(weight, f(a)).real

    def reverse(a, da, weight):
        return (jax.grad(loss)(a, weight) * da).real.sum()

    def forward(a, da, weight):
        return jax.jvp(partial(loss, weight=weight), (a,), (da,))[1]

    def twice(a, da, weight):
        return jax.jvp(lambda a: reverse(a, da, weight), (a,), (da,))[1]

    return jax.jit({"value": f, "reverse": reverse, "forward": forward, "twice": twice}[mode])


def _curve(rng, a, fixed_rank):
    """A random curve through `a`, and its tangent there. It stays Hermitian if `a` is."""
    hermitian = a.shape == adjoint(a).shape and np.allclose(a, adjoint(a), rtol=0, atol=1e-7)
    if not fixed_rank:
        da = gaussian(rng, a.shape, a.dtype)
        da = (da + adjoint(da)) / 2 if hermitian else da
        return lambda t: a + t * da, da
    x, y = (gaussian(rng, (n, n), a.dtype) for n in a.shape[-2:])
    y = adjoint(x) if hermitian else y
    return lambda t: a + t * (x @ a + a @ y) + t * t * x @ a @ y, x @ a + a @ y


@dataclass(frozen=True)
class Remedy:
    """`ours` maps an array to an array with pyfactor, and `truth` does so with NumPy or SciPy."""

    ours: Callable
    truth: Callable

    def at(self, a, mode="reverse", *, fixed_rank=False, tolerance=1e-8, h=1e-4, using=1):
        """The check of a derivative at `a`. The mask `using` leaves outputs out of the loss."""
        return partial(self._check, a, mode, fixed_rank, tolerance, h, using)

    def value_at(self, a, tolerance):
        return lambda: assert_close(program(self.ours, "value")(a), self.truth(a), tolerance)

    def _check(self, a, mode, fixed_rank, tolerance, h, using):
        rng, exact = np.random.default_rng(1), a.astype(np.result_type(a, np.float64))
        (curve, da), value = _curve(rng, exact, fixed_rank), np.asarray(self.truth(exact))
        weight = gaussian(rng, value.shape, value.dtype) * using
        found = program(self.ours, mode)(a, da.astype(a.dtype), weight)

        def derivative(f):
            return lambda t: slope(f, t, 1.0, h)

        expected = derivative(lambda t: inner(weight, self.truth(curve(t))))
        expected = (derivative(expected) if mode == "twice" else expected)(0.0)
        assert abs(expected) > 1e-3, "a derivative of zero would show little"
        assert_close(found, expected, tolerance)


def product(factors):
    return factors[0] @ factors[1]


def rebuilt(u, s, vh, *_):
    return (u * s[None]) @ vh


def span(v):
    return v @ adjoint(v)


def best(a, k):
    """The nearest matrix of rank `k`."""
    u, s, vh = np.linalg.svd(a)
    return rebuilt(u[:, :k], s[:k], vh[:k])


def in_gauge(v):
    """The largest entry of each column is real and positive."""
    pivots = v[abs(v).argmax(axis=0), range(v.shape[1])]
    return v * abs(pivots) / pivots


def left_vectors(a, k):
    return in_gauge(np.linalg.svd(a)[0][:, :k])


def top_vectors(a, k):
    return in_gauge(np.linalg.eigh(a)[1][:, ::-1][:, :k])


def positive_qr(a):
    q, r = np.linalg.qr(a)
    return q * np.sign(np.diag(r))


def descending(w):
    return w[np.argsort(-abs(w))]


def unchanged(a):
    return a


# Two factors whose bond the loss contracts. Where nothing is cut off, that gives the matrix back.
split = Remedy(lambda a: product(pf.svd_split(a, NO_ZEROS)), unchanged)
split_to_the_left = Remedy(lambda a: product(pf.svd_split(a, 3, (1, 0))), unchanged)
split_to_the_right = Remedy(lambda a: product(pf.svd_split(a, 3, (0, 1))), unchanged)
left_orth = Remedy(lambda a: product(pf.left_orth(a)), unchanged)
right_orth = Remedy(lambda a: product(pf.right_orth(a)), unchanged)
polar = Remedy(lambda a: product(pf.left_polar(a)), unchanged)


def _split_blocks(blocks):
    left, right, _ = pf.svd_split_blocks(list(blocks), NO_ZEROS)
    return jnp.stack([product(pair) for pair in zip(left, right, strict=True)])


split_blocks = Remedy(_split_blocks, unchanged)

# Single vectors, in the gauge that the reference states.
svd_vectors = Remedy(lambda a: pf.svd_trunc(a, NO_ZEROS).u[:, :2], partial(left_vectors, k=2))
block_vectors = Remedy(
    lambda blocks: jnp.stack(pf.svd_trunc_blocks(list(blocks), NO_ZEROS).u)[..., :2],
    lambda blocks: np.stack([left_vectors(a, 2) for a in blocks]),
)
eigh_vectors = Remedy(lambda a: pf.eigh_trunc(a, 3).v, partial(top_vectors, k=3))
qr = Remedy(lambda a: pf.qr_compact(a).q, positive_qr)
lq = Remedy(lambda a: pf.lq_compact(a).q, lambda a: positive_qr(a.T).T)
fixed_phases = Remedy(
    lambda a: pf.eigh_full(a, fixgauge=True).v, lambda a: in_gauge(np.linalg.eigh(a)[1])
)
magnitudes = Remedy(
    lambda a: abs(pf.eigh_full(a, fixgauge=False).v), lambda a: abs(np.linalg.eigh(a)[1])
)


def _up_to_rank_two(q, r, perm):
    """Rounding orders the dependent columns, so those of `r` go back to the order of `a`."""
    return [q[:, :2].T, r[:2, perm.argsort()]]


def _pivoted_by_scipy(a):
    q, r, perm = scipy.linalg.qr(a, pivoting=True)
    signs = np.diag(np.sign(np.diag(r)))
    return np.stack(_up_to_rank_two(q @ signs, signs @ r, perm))


pivoted = Remedy(lambda a: jnp.stack(_up_to_rank_two(*pf.qr_pivoted(a))), _pivoted_by_scipy)

# Spans.
eigh_span = Remedy(lambda a: span(pf.eigh_full(a).v[:, 1:]), lambda a: span(top_vectors(a, 3)))
null_span = Remedy(lambda a: span(pf.left_null(a)), lambda a: span(scipy.linalg.null_space(a.T)))
left_null = Remedy(
    lambda a: span(pf.left_null_trunc(a, NO_ZEROS).basis),
    lambda a: span(scipy.linalg.null_space(a.T, 1e-10)),
)
right_null = Remedy(
    lambda a: span(pf.right_null_trunc(a, NO_ZEROS).basis.T),
    lambda a: span(scipy.linalg.null_space(a, 1e-10)),
)


def kept_part(trunc, rank):
    """Of a Hermitian matrix, where `trunc` is expected to keep `rank` values."""

    def ours(a):
        p, b, _ = pf.eigh_subspace(a, trunc)
        return p @ b @ p.T

    return Remedy(ours, partial(best, k=rank))


def kept_span(trunc, rank):
    return Remedy(
        lambda a: span(pf.eigh_subspace(a, trunc).p), lambda a: span(top_vectors(a, rank))
    )


subspace, subspace_span = kept_part(3, 3), kept_span(3, 3)
without_the_multiplet = kept_part(pf.truncrank(2, multiplet_tol=1e-4), 1)
nonzero_span = kept_span(pf.truncrank(3) & NO_ZEROS, 2)


def _last_two(a):
    """The projector onto the last two right singular vectors."""
    return span(np.linalg.svd(a)[2][-2:].T)


def _small_part(a):
    return pf.eigh_function(a, lambda w: jnp.where(w < 0.1, 1.0, 0.0))


LAST_TWO = pf.truncrank(2, "smallest")
last_by_split = Remedy(lambda a: span(pf.svd_split(a, LAST_TWO, (1, 0)).right.T), _last_two)
last_by_polar = Remedy(lambda a: _small_part(pf.left_polar(a).p), _last_two)
last_by_subspace = Remedy(lambda a: span(pf.eigh_subspace(a, LAST_TWO).p), _last_two)
last_by_function = Remedy(_small_part, _last_two)


def _top_three(a):
    return np.linalg.svd(a, compute_uv=False)[:3]


def _trace_of_exp(block):
    return jnp.trace(pf.eigh_function(block, jnp.exp))


subspace_values = Remedy(lambda a: pf.eigh_subspace(a, 3).info.values, _top_three)
trace_of_b = Remedy(
    lambda a: _trace_of_exp(pf.eigh_subspace(a, 3).b), lambda a: np.exp(_top_three(a)).sum()
)
trace_of_left = Remedy(lambda a: _trace_of_exp(span(pf.svd_split(a, 3).left.T)), trace_of_b.truth)

# Functions of a Hermitian matrix.
exp = Remedy(lambda a: pf.eigh_function(a, jnp.exp), scipy.linalg.expm)
smooth_root = Remedy(
    lambda a: pf.eigh_function(a, lambda w: jnp.sqrt(w + 0.1)),
    lambda a: scipy.linalg.sqrtm(a + 0.1 * np.eye(len(a))),
)


def _flat_root(w, cut=1e-12):
    return jnp.where(abs(w) > cut, jnp.sqrt(jnp.where(abs(w) > cut, w, 1)), 0)


def _root_at_rank_two(a):
    w, v = np.linalg.eigh(a)
    return span(v[:, -2:] * w[-2:] ** 0.25)


flat_root = Remedy(lambda a: pf.eigh_function(a, _flat_root), _root_at_rank_two)


def _shifted_exp(a, source):
    shift = pf.eigh_vals(source).max()
    return pf.eigh_function(a, lambda w: jnp.exp(w - shift))


def _of_unit_trace(x):
    return x / x.trace()


shifted_exp = Remedy(
    lambda a: _shifted_exp(a, a), lambda a: scipy.linalg.expm(a) / np.exp(np.linalg.eigvalsh(a)[-1])
)
softmax = Remedy(
    lambda a: _of_unit_trace(_shifted_exp(a, jax.lax.stop_gradient(a))),
    lambda a: _of_unit_trace(scipy.linalg.expm(a)),
)

# General matrices, and pencils as a stack of two.
eig_values = Remedy(lambda a: pf.eig_vals(a).real, lambda a: descending(np.linalg.eigvals(a)).real)
top_value = Remedy(lambda a: pf.eig_trunc(a, 1).w.real, lambda a: eig_values.truth(a)[:1])


def _value_and_error(a):
    w, _, info = pf.eig_trunc(a, 1)
    return jnp.stack([w[0].real, info.error])


def _value_and_error_by_numpy(a):
    w = descending(np.linalg.eigvals(a))
    return np.array([w[0].real, np.linalg.norm(w[1:])])


value_and_error = Remedy(_value_and_error, _value_and_error_by_numpy)
schur_span = Remedy(
    lambda a: span(pf.schur_full(a).z[:, :3]).real,
    lambda a: span(scipy.linalg.schur(a, "complex", sort=lambda w: abs(w) > 1.5)[1][:, :3]).real,
)
pencil_values = Remedy(
    lambda pencil: pf.gen_eig_vals(*pencil).real,
    lambda pencil: descending(scipy.linalg.eigvals(*pencil)).real,
)


definite_pencil = Remedy(
    lambda pencil: jnp.trace(pf.gen_eigh_subspace(*pencil, 3).b),
    lambda pencil: scipy.linalg.eigvalsh(*pencil)[-3:].sum(),
)
general_root = Remedy(pf.squareroot, scipy.linalg.sqrtm)
log_and_powers = Remedy(
    lambda a: pf.logarithm(a) + pf.power(a, -2) + pf.exponential(a),
    lambda a: scipy.linalg.logm(a) + np.linalg.matrix_power(a, -2) + scipy.linalg.expm(a),
)


def of_entries(f):
    """`f` rebuilds the matrix from the factors of a `Diagonal`, whose entries come as one row."""
    return Remedy(lambda row: f(pf.Diagonal(row[0])), lambda row: np.diag(row[0]))


diagonal_split = of_entries(split.ours)
diagonal_svd = of_entries(lambda d: rebuilt(*pf.svd_trunc(d, NO_ZEROS)))
diagonal_orth = of_entries(lambda d: product([x.to_dense() for x in pf.left_orth(d)]))


def by_algorithm(alg, k):
    return Remedy(lambda a: product(pf.svd_split(a, k, alg=alg)), partial(best, k=k))


def _quimb_split(a, **options):
    decomp = pytest.importorskip("quimb.tensor.decomp")
    pf.quimb.register()
    try:
        with jax.numpy_rank_promotion("allow"):  # quimb relies on it.
            return decomp.array_split(a, **options)[::2]
    finally:
        pf.quimb.unregister()


def quimb_svd(cutoff):
    return Remedy(lambda a: product(_quimb_split(a, method="svd", cutoff=cutoff)), unchanged)


quimb_qr = Remedy(lambda a: _quimb_split(a, method="qr")[0], positive_qr)
