"""Every message is drawn, and each remedy that it names is silent and right under `jit`."""

import importlib
import pkgutil
import re
from functools import cache, cached_property

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import pyfactor as pf
from tests.rules import remedies as do
from tests.support.helpers import (
    assert_close,
    gaussian,
    isometry,
    warns,
    with_eigenvalues,
    with_singular_values,
)

rng = np.random.default_rng(0)


def matrix(*values, m=4, n=4):
    return with_singular_values(rng, (m, n), values)


def hermitian(*values, dtype=np.float64):
    return with_eigenvalues(rng, values, dtype)


def similar(t):
    basis = isometry(rng, 4, 4) * [1, 1.5, 2, 2.5] @ isometry(rng, 4, 4)
    return basis @ t @ np.linalg.inv(basis)


PLAIN, TIED, RANK_TWO = matrix(4, 3, 2, 1), matrix(3, 2, 2, 1), matrix(2, 1)
TINY, TALL, WIDE = matrix(1, 0.5, 2e-12, 1e-12), matrix(2, 1, m=5, n=3), matrix(2, 1, m=3, n=5)
NEARLY_DEPENDENT = PLAIN @ (np.eye(4) + np.outer([1, 1e-11 - 1, 0, 0], [0, 1, 0, 0]))
CROWDED = matrix(3, 2, 1, *(1 - np.geomspace(1e-6, 1, 197)), m=200, n=200)
PLAIN_BLOCKS, TIED_BLOCKS, RANK_TWO_BLOCKS = (
    np.stack([a, a.T / 7]) for a in (PLAIN, TIED, RANK_TWO)
)
TIED_ENTRIES, PADDED_ENTRIES = np.array([[3.0, 2, 2, 1]]), np.array([[3.0, -2, 0, 1]])
# Hermitian.
PLAIN_H, TIED_H, RANK_TWO_H = hermitian(4, 3, 2, 1), hermitian(3, 2, 2, 1), hermitian(2, 1, 0, 0)
CLOSE_H, TINY_H = hermitian(3, 2 + 1e-6, 2, 1), hermitian(1, 0.5, 2e-12, 1e-12)
GRADED_H, COMPLEX_H = hermitian(1, 0.5, 4e-7, 2e-7), hermitian(4, 3, 2, 1, dtype=complex)
# General.
TIED_G, TIED_LAST_G = similar(np.diag([3.0, 2, 2, 1])), similar(np.diag([3.0, 2, 1, 1]))
JORDAN = similar(np.diag([3.0, 2, 2, 1]) + np.diag([0.0, 1, 0], 1))
ONE_WAY = 3 * np.eye(4) + np.eye(4, k=1) + 1e-6 * np.eye(4, k=-1)  # Hops left are rare.
# Pencils. The singular one has the values 3, 2 and 1, and a shared null vector on each side.
B = hermitian(2, 1.5, 1.2, 1)
INFINITE_PENCIL = np.stack([PLAIN_H, hermitian(3, 2, 1, 0)])
TIED_PENCIL = np.stack([np.linalg.cholesky(B) @ TIED_H @ np.linalg.cholesky(B).T, B])
SINGULAR_PENCIL = PLAIN @ np.stack([np.diag([3.0, 2, 1, 0]), np.diag([1.0, 1, 1, 0])]) @ TIED


def scaled(a, step):
    """`t⁻¹ a t`, where the diagonal of `t` holds the powers of `step`."""
    t = step ** np.arange(4)
    return a * t / t[:, None]


def noise(x):
    return gaussian(np.random.default_rng(2), x.shape, x.dtype)


def pulled(f, a, *args, of=None, **options):
    """Reverse mode on NumPy, for a loss of the output named `of`, or of the only output."""

    def draw():
        out, back = pf.pullback(f, a, *args, **options)
        if of is None:
            return back(noise(out))
        bar = jax.tree.map(noise, getattr(out, of))
        return back(tuple(bar if name == of else None for name in out._fields))

    return draw


def contracted(f, a, *args):
    """Reverse mode on NumPy, for a loss of the product of the factors."""

    def draw():
        out, back = pf.pullback(f, a, *args)
        weight = noise(a)
        if "s" in out._fields:
            u, s, vh = out[:3]
            bars = weight @ vh.T * s, np.diag(u.T @ weight @ vh.T), (u * s).T @ weight
        else:
            bars = weight @ out[1].T, out[0].T @ weight
        return back((*bars, *[None] * (len(out) - len(bars))))

    return draw


def pushed(f, a, *args):
    return lambda: pf.pushforward(f, a, jax.tree.map(noise, a), *args)


def traced(f, a, mode="reverse"):
    """For what only JAX has: second derivatives, and quimb."""
    return lambda: do.program(f, mode)(a, noise(a), noise(jax.eval_shape(f, a)))


CASES = []


class Case(dict):
    """A call that draws a warning. Maps words of that message to the checks that obey them."""

    def __init__(self, kind, name, draw):
        self.kind, self.name, self._draw = kind, name, draw
        CASES.append(self)

    @cached_property
    def message(self):
        with pf.diagnostics() as found:
            jax.block_until_ready(self._draw())
        messages = {entry.kind: entry.message for entry in found}
        assert self.kind in messages
        return messages[self.kind].partition(": ")[2]


CUTOFF = "trunctol(rtol=1e-13)"
split_without_zeros = do.split.at(RANK_TWO, fixed_rank=True)
left_null_space = do.left_null.at(RANK_TWO, fixed_rank=True)
right_null_space = do.right_null.at(RANK_TWO, fixed_rank=True)

# Phases and bases.
case = Case("phase", "eigh_full", pulled(pf.eigh_full, COMPLEX_H, of="v", fixgauge=False))
case["Use fixgauge=True"] = do.fixed_phases.at(COMPLEX_H)
case["a loss that the phases leave unchanged"] = do.magnitudes.at(COMPLEX_H)

case = Case("cluster_basis", "eigh_full", pulled(pf.eigh_full, TIED_H, of="v"))
case["invariant under rotations of that basis"] = do.eigh_span.at(TIED_H)
case["also uses those values"] = do.subspace.at(TIED_H)
case["forward mode, needs eigh_subspace"] = do.subspace.at(TIED_H, "forward")
case["or eigh_function"] = do.exp.at(TIED_H, "forward")

case = Case("bond_basis", "left_orth", pulled(pf.left_orth, PLAIN, of="v"))
case["Contract the bond"] = do.left_orth.at(PLAIN)
case["for a fixed basis, use qr_compact"] = do.qr.at(PLAIN)
case["or lq_compact"] = do.lq.at(PLAIN)

case = Case("bond_basis", "svd_split", pulled(pf.svd_split, PLAIN, do.NO_ZEROS, of="left"))
case["Contract the bond"] = do.split.at(PLAIN)
case["for a fixed basis, use svd_trunc"] = do.svd_vectors.at(PLAIN)

case = Case("bond_basis", "eigh_subspace", pulled(pf.eigh_subspace, PLAIN_H, 3, of="b"))
case["Contract the bond"] = do.subspace.at(PLAIN_H)
case["for a fixed basis, use eigh_trunc"] = do.eigh_vectors.at(PLAIN_H)
case["is in info.values"] = do.subspace_values.at(PLAIN_H)

case = Case("bond_basis", "blocks", pulled(pf.svd_split_blocks, [*PLAIN_BLOCKS], 8, of="left"))
case["Contract the bond"] = do.split_blocks.at(PLAIN_BLOCKS)
case["for a fixed basis, use svd_trunc_blocks"] = do.block_vectors.at(PLAIN_BLOCKS)

case = Case("bond_basis", "quimb", traced(do.quimb_qr.ours, RANK_TWO))
case["a matrix of full rank whose leading square block is well"] = do.quimb_qr.at(PLAIN)

case = Case("null_basis", "left_null", pulled(pf.left_null, PLAIN[:, :2]))
case["the projector onto them"] = do.null_span.at(PLAIN[:, :2])

# Repeated values.
case = Case("cluster_values", "svd_compact", contracted(pf.svd_compact, TIED))
case["use svd_split"] = do.split.at(TIED)
case["or left_polar"] = do.polar.at(TIED)

case = Case("cluster_values", "svd_trunc", contracted(pf.svd_trunc, TIED, do.NO_ZEROS))
case["use svd_split"] = do.split.at(TIED)

case = Case("cluster_values", "blocks", pulled(pf.svd_trunc_blocks, [*TIED_BLOCKS], 8, of="s"))
case["use svd_split_blocks"] = do.split_blocks.at(TIED_BLOCKS)

case = Case("cluster_values", "Diagonal", pulled(pf.svd_vals, pf.Diagonal(TIED_ENTRIES[0])))
case["use svd_split"] = do.diagonal_split.at(TIED_ENTRIES)

case = Case("cluster_split", "eigh_full", pushed(pf.eigh_full, TIED_H))
case["Use eigh_subspace"] = do.subspace.at(TIED_H, "forward")
case["or eigh_function"] = do.exp.at(TIED_H, "forward")

case = Case("cluster_split", "info.values", lambda: pushed(pf.svd_split, TIED, 3)()[1].info.values)
case["the trace of its eigh_function. That block is b"] = do.trace_of_b.at(TIED_H, "forward")
case["leftᴴ left for svd_split with its default powers"] = do.trace_of_left.at(TIED, "forward")

case = Case("cluster_split", "eig_vals", pushed(pf.eig_vals, TIED_G))
case["eig_trunc that keeps only simple eigenvalues"] = do.top_value.at(TIED_G, "forward")
case["for a Hermitian matrix, eigh_subspace"] = do.subspace.at(TIED_H, "forward")
case["squareroot"] = do.general_root.at(TIED_G, "forward")
case["logarithm, power or exponential"] = do.log_and_powers.at(TIED_G, "forward")

case = Case("cluster_split", "schur_full", pushed(pf.schur_full, TIED_G))
case["one reverse-mode gradient of the span of the leading columns of z"] = do.schur_span.at(TIED_G)

case = Case("cluster_split", "gen_eig_vals", pushed(pf.gen_eig_vals, (*TIED_PENCIL,)))
case["of the simple eigenvalues alone"] = do.pencil_values.at(TIED_PENCIL, using=[1, 0, 0, 1])
case["gen_eigh_subspace"] = do.definite_pencil.at(TIED_PENCIL, "forward")

case = Case("cluster_split", "gen_eigh_vals", pushed(pf.gen_eigh_vals, (*TIED_PENCIL,)))
case["Use gen_eigh_subspace"] = do.definite_pencil.at(TIED_PENCIL, "forward")

case = Case("bond_basis", "pencil", pulled(pf.gen_eigh_subspace, (PLAIN_H, B), 2, of="p"))
case["use gen_eigh_full"] = do.Remedy(
    lambda pencil: pf.gen_eigh_full(*pencil).v ** 2,
    lambda pencil: scipy.linalg.eigh(*pencil)[1] ** 2,
).at(np.stack([PLAIN_H, B]))

CLOSE = matrix(1, 0.5, 1e-4 + 3e-12, 1e-4)


def last_two_by_svd():
    (_, _, vh), back = pf.pullback(pf.svd_compact, CLOSE)
    back((None, None, np.diag([0, 0, 1, 1]) @ vh @ PLAIN_H))


def last_two_by_eigh():
    (_, v), back = pf.pullback(pf.eigh_full, TINY_H)
    back((None, PLAIN_H @ v @ np.diag([1, 1, 0, 0])))


def rebuilt_by_eigh(a):
    w, v = pf.eigh_full(a)
    return do.rebuilt(v, w, v.T)


case = Case("near_ties", "svd_compact", last_two_by_svd)
case["Use svd_split"] = do.last_by_split.at(CLOSE)
case["or left_polar"] = do.last_by_polar.at(CLOSE)

case = Case("near_ties", "eigh_full", last_two_by_eigh)
case["Use eigh_subspace"] = do.last_by_subspace.at(TINY_H)
case["or eigh_function"] = do.last_by_function.at(TINY_H)

case = Case("near_ties_twice", "eigh_full", traced(rebuilt_by_eigh, CLOSE_H, "twice"))
case["Use eigh_subspace"] = do.subspace.at(CLOSE_H, "twice", h=2e-3)
case["or eigh_function"] = do.exp.at(CLOSE_H, "twice", h=2e-3)

case = Case("discarded_cluster", "eig_trunc", traced(do.value_and_error.ours, TIED_LAST_G, "twice"))
case["Differentiate info.error only once"] = do.value_and_error.at(TIED_LAST_G)
case["a loss without it"] = do.value_and_error.at(TIED_LAST_G, "twice", h=2e-3, using=[1, 0])

case = Case("cut", "a multiplet", pulled(pf.eigh_trunc, TIED_H, 2, of="w"))
case["Keep another number"] = do.subspace.at(TIED_H)
case["truncrank(k, multiplet_tol=1e-4)"] = do.without_the_multiplet.at(TIED_H)

case = Case("cut", "zeros", pulled(pf.eigh_trunc, RANK_TWO_H, 3, of="v"))
case[f"`& {CUTOFF}` if the values are zeros"] = do.nonzero_span.at(RANK_TWO_H, fixed_rank=True)

case = Case("cut", "float32", pulled(pf.eigh_trunc, GRADED_H.astype(np.float32), 3, of="v"))
case["keep fewer"] = do.kept_span(2, 2).at(GRADED_H.astype(np.float32), tolerance=1e-5)
# The differences carry an error of eps/(gap·h).
case["to float64"] = do.subspace_span.at(GRADED_H, fixed_rank=True, h=2e-3, tolerance=1e-5)

# Zeros, and values close to them.
case = Case("null_vectors", "svd_compact", pulled(pf.svd_compact, RANK_TWO, of="u"))
case[f"truncate with {CUTOFF}, in svd_trunc"] = do.svd_vectors.at(RANK_TWO, fixed_rank=True)
case["svd_split"] = split_without_zeros
case["or their forms"] = do.block_vectors.at(RANK_TWO_BLOCKS, fixed_rank=True)
case["forms for blocks"] = do.split_blocks.at(RANK_TWO_BLOCKS, fixed_rank=True)
case["use left_null_trunc"] = left_null_space
case["and right_null_trunc"] = right_null_space

case = Case("null_values", "left_polar", contracted(pf.left_polar, RANK_TWO))
case["Start from a matrix of full rank"] = do.polar.at(RANK_TWO + 1e-3 * PLAIN)
case[f"truncate with {CUTOFF}: in svd_split"] = split_without_zeros
case["in left_null_trunc"] = left_null_space
case["or right_null_trunc"] = right_null_space

case = Case("null_power", "svd_split", contracted(pf.svd_split, RANK_TWO, 4))
case[f"Discard the zeros with `& {CUTOFF}`"] = split_without_zeros
case["powers (1, 0) for a tall"] = do.split_to_the_left.at(TALL)
case["(0, 1) for a wide one"] = do.split_to_the_right.at(WIDE)

case = Case("larger_null_space", "left_null", pushed(pf.left_null, TALL))
case[f"Let {CUTOFF} find the rank, as the truncation of left_null_trunc"] = left_null_space
case["or right_null_trunc"] = right_null_space

case = Case("zero_entry", "Diagonal", pulled(pf.left_polar, pf.Diagonal(PADDED_ENTRIES[0]), of="p"))
nonzero = np.diag([1, 1, 0, 1])
case[f"truncate with {CUTOFF}, in svd_trunc"] = do.diagonal_svd.at(PADDED_ENTRIES, using=nonzero)
case["or svd_split"] = do.diagonal_split.at(PADDED_ENTRIES, using=nonzero)
case["left_orth is exact"] = do.diagonal_orth.at(PADDED_ENTRIES)

uncut = do.quimb_svd(0.0)
case = Case("kept_zeros", "quimb", traced(uncut.ours, RANK_TWO))
case["Start slightly away"] = uncut.at(RANK_TWO + 1e-3 * PLAIN)
case["a cutoff such as 1e-10"] = do.quimb_svd(1e-10).at(RANK_TWO, fixed_rank=True)
single = RANK_TWO.astype(np.float32)
# The slope is 0.16, a sum of 16 terms of about 1, each of which carries a few eps.
case["1e-5 in float32"] = do.quimb_svd(1e-5).at(single, fixed_rank=True, tolerance=1e-4)

case = Case("dependent_columns", "qr_compact", contracted(pf.qr_compact, RANK_TWO))
case["left_orth if the matrix is wide or square"] = do.left_orth.at(RANK_TWO)
case["right_orth if it is tall"] = do.right_orth.at(TALL)
case[f"svd_split and {CUTOFF}"] = split_without_zeros

case = Case("dependent_columns", "qr_pivoted", pulled(pf.qr_pivoted, RANK_TWO, of="q"))
case["the columns of q and the rows of r up to the rank alone"] = do.pivoted.at(RANK_TWO)
case[f"svd_split and {CUTOFF}"] = split_without_zeros

case = Case("rounding", "qr_compact", contracted(pf.qr_compact, NEARLY_DEPENDENT))
case["left_orth if the matrix is wide or square"] = do.left_orth.at(NEARLY_DEPENDENT)
case["right_orth if it is tall"] = do.right_orth.at(np.vstack([NEARLY_DEPENDENT[:, :3], [1, 1, 0]]))
case[f"svd_split and {CUTOFF}"] = do.split.at(NEARLY_DEPENDENT)

case = Case("small_values", "left_polar", contracted(pf.left_polar, TINY))
case["use left_orth"] = do.left_orth.at(TINY)
case["right_orth"] = do.right_orth.at(matrix(1, 0.5, 1e-12, m=5, n=3))
case["or svd_split"] = do.split.at(TINY)

# Matrices that are far from normal, and pencils.
case = Case("defective", "a Jordan block", pulled(pf.eig_vals, JORDAN))
case["Leave that value out of the loss"] = do.eig_values.at(JORDAN, using=[1, 0, 0, 1])
case["and info.error too"] = do.value_and_error.at(JORDAN, using=[1, 0])
case["eig_trunc (of b⁻¹a, for a pencil) can keep just"] = do.top_value.at(JORDAN, "forward")
case["leading columns of the z of schur_full"] = do.schur_span.at(JORDAN)

case = Case("defective", "bad scales", pulled(pf.eig_vals, scaled(PLAIN_H, 1e3)))
case["factor a similar matrix t⁻¹ a t"] = do.eig_values.at(scaled(scaled(PLAIN_H, 1e3), 1e-3))

# A pencil is balanced only if b needs it, and a diagonal b does not.
lopsided = scaled(np.stack([PLAIN_H, np.diag([1, 1.5, 2, 2.5])]), 1e3)
case = Case("defective", "a pencil", pulled(pf.gen_eig_vals, (*lopsided,)))
case["with t⁻¹ b t"] = do.pencil_values.at(scaled(lopsided, 1e-3))

case = Case("defective", "float32", pulled(pf.eig_vals, scaled(PLAIN_H, 30.0).astype(np.float32)))
case["from float32 to float64"] = do.eig_values.at(scaled(PLAIN_H, 30.0), h=1e-7, tolerance=1e-7)

case = Case("ill_conditioned", "eig_vals", pulled(pf.eig_vals, ONE_WAY))
case["Factor a similar matrix t⁻¹ a t"] = do.eig_values.at(scaled(ONE_WAY, 1e-3), h=2e-6)

pencil = np.stack([ONE_WAY, np.eye(4) + 0.1 * ONE_WAY])
case = Case("ill_conditioned", "gen_eig_vals", pulled(pf.gen_eig_vals, (*pencil,)))
case["with t⁻¹ b t"] = do.pencil_values.at(scaled(pencil, 1e-3), h=1e-6)

case = Case("infinite_value", "gen_eig_vals", pulled(pf.gen_eig_vals, (*INFINITE_PENCIL,)))
case["Swap a and b"] = do.pencil_values.at(INFINITE_PENCIL[::-1])
case["finite ones alone, which come last"] = do.pencil_values.at(
    INFINITE_PENCIL, using=[0, 1, 1, 1]
)


def completing_the_rank():
    """Finds the values 3, 2 and 1, and their slopes when they move by 1, 10 and 100."""
    values, gradient = (do.program(do.pencil_values.ours, mode) for mode in ("value", "reverse"))
    terms = gaussian(np.random.default_rng(3), (2, 2, 4, 1))
    first, second = (SINGULAR_PENCIL + np.stack([x @ y.T, np.zeros((4, 4))]) for x, y in terms)
    w, others = np.asarray(values(first)), np.asarray(values(second))
    stay = abs(w[:, None] - others[abs(others) < 1e6]).min(axis=1) < 1e-6
    assert_close(w[stay], [3, 2, 1], 1e-11)
    move = np.stack([PLAIN @ np.diag([1, 10, 100, 0]) @ TIED, np.zeros((4, 4))])
    assert_close([gradient(first, move, row) for row in np.eye(4)[stay]], [1, 10, 100], 1e-10)


for kind in "lost_values", "singular_pencil":
    case = Case(kind, "a shared null vector", pulled(pf.gen_eig_vals, (*SINGULAR_PENCIL,)))
    case["Add x @ y.T to a"] = completing_the_rank

# Functions of a matrix.
PADDED = np.diag([2.0, 1, 0, 0])
root = pulled(pf.eigh_function, PADDED, np.sqrt, derivative=lambda w: 0.5 / np.sqrt(w))
case = Case("rough_function", "a root", root)
case["Smooth f there"] = do.smooth_root.at(PADDED)
flat = "where(abs(w) > cut, f(where(abs(w) > cut, w, 1)), 0)"
case[flat] = do.flat_root.at(RANK_TWO_H, fixed_rank=True)

NEGATIVE = hermitian(3, 2, 1, -1)
rooted = jax.jit(pf.squareroot)
case = Case("no_principal_branch", "negative", lambda: rooted(NEGATIVE))
case["pass a.astype(complex)"] = do.Remedy(
    lambda a: jnp.linalg.matrix_power(pf.squareroot(a.astype(complex)), 2), lambda a: a
).value_at(NEGATIVE, 1e-14)
case["For a whole power, pass a Python int"] = do.Remedy(
    lambda a: pf.power(a, 2), lambda a: a @ a
).at(NEGATIVE)

case = Case("no_principal_branch", "nilpotent", lambda: rooted(np.eye(4, k=1)))
case["Add a multiple of the identity"] = do.general_root.at(np.eye(4, k=1) + np.eye(4), "forward")

case = Case("branch_point", "a root", pulled(pf.squareroot, RANK_TWO_H))
case["Add a multiple of the identity"] = do.general_root.at(RANK_TWO_H + np.eye(4), "forward")
case["use eigh_function with an f that is flat"] = do.flat_root.at(RANK_TWO_H, fixed_rank=True)

case = Case("branch_cut", "a root", pulled(pf.squareroot, NEGATIVE + 0j))
case["Multiply the matrix by a phase"] = do.general_root.at(NEGATIVE * 1j, "forward")


def shifted(w):
    return np.exp(w - w.max())


case = Case("not_elementwise", "max", pulled(pf.eigh_function, TIED_H, shifted, derivative=shifted))
case["close over that number, computed from eigh_vals(a)"] = do.shifted_exp.at(PLAIN_H)
case["eigh_vals(stop_gradient(a)), since the values may repeat"] = do.softmax.at(-RANK_TWO_H)

# Iterations. The gap at the cut is 1e-6, which costs the reference six digits.
stuck = pulled(pf.svd_trunc, CROWDED, 3, of="u", alg="partial_only")
case = Case("unconverged_derivative", "svd_trunc", stuck)
case["Use alg='full'"] = do.by_algorithm("full", 3).at(CROWDED, h=1e-9, tolerance=1e-5)

case = Case("unconverged_factors", "svd_trunc", stuck)
case["Use alg='auto'"] = do.by_algorithm("auto", 3).value_at(CROWDED, 1e-8)
case["or 'partial'"] = do.by_algorithm("partial", 3).value_at(CROWDED, 1e-8)
case["or another rank"] = do.by_algorithm("partial_only", 2).value_at(CROWDED, 1e-8)


def as_operator(a):
    return pf.Operator(lambda x: a @ x, shape=a.shape, dtype=a.dtype)


def lowest(**options):
    return do.Remedy(
        lambda a: (
            pf.eigh_trunc(as_operator((a + a.T) / 2), pf.truncrank(1, "smallest"), **options).w
        ),
        lambda a: np.linalg.eigvalsh((a + a.T) / 2)[:1],
    )


BAND = hermitian(*np.linspace(1, 2, 60))
case = Case("unconverged_factors", "operator", lambda: lowest(max_products=20).ours(BAND))
case["Raise max_products"] = lowest(max_products=200).value_at(BAND, 1e-13)
case["or residual_tol"] = lowest(max_products=20, residual_tol=0.05).value_at(BAND, 1e-2)

case = Case(
    "bad_operator", "eigh_trunc", lambda: jax.jit(lambda a: pf.eigh_trunc(as_operator(a), 1))(PLAIN)
)
case["Apply its Hermitian part"] = lowest().value_at(PLAIN, 1e-13)
case["use eig_trunc"] = do.Remedy(
    lambda a: abs(pf.eig_trunc(as_operator(a), 1).w[0]), lambda a: abs(np.linalg.eigvals(a)).max()
).value_at(PLAIN, 1e-13)
case["or svd_trunc"] = do.Remedy(
    lambda a: pf.svd_trunc(as_operator(a), 1).s[0], lambda a: np.linalg.norm(a, 2)
).value_at(PLAIN, 1e-13)

# Fixed points.
SIGNED = hermitian(-3, 2, 1, 0.5)


def spanned(step, start=PLAIN[:, :2], **settings):
    """The projector onto the columns of a fixed point, which are the two leading vectors."""

    def ours(a):
        x = pf.fixed_point(step, start, a + a.T, **settings).x
        p = x[0] if isinstance(x, tuple) else x
        return p @ p.T

    def truth(a):
        v = np.linalg.eigh(a + a.T)[1][:, [0, -1]]
        return v @ v.T

    return do.Remedy(ours, truth)


def power_step(p, a):
    return pf.left_orth(a @ p, align=p).v


case = Case(
    "unconverged_fixed_point", "steps", lambda: spanned(power_step, max_steps=12).ours(SIGNED)
)
case["Raise max_steps"] = spanned(power_step, max_steps=100).at(SIGNED)
case["or tol"] = spanned(power_step, max_steps=12, tol=1e-2).value_at(SIGNED, 2e-2)
case["leave it out with watch"] = spanned(
    lambda x, a: (power_step(x[0], a), -x[1]), (PLAIN[:, :2], 1.0), watch=lambda x: x[0]
).value_at(SIGNED, 1e-11)

unaligned = spanned(lambda p, a: pf.left_orth(a @ p).v, max_steps=100)
case = Case("wandering_gauge", "left_orth", lambda: unaligned.ours(SIGNED))
case["pass it as align"] = spanned(power_step, max_steps=100).at(SIGNED)


def stationary(normalise):
    """The distribution that a Markov chain with the weights `a²` keeps."""

    def chain(a):
        return a * a / (a * a).sum(axis=0, keepdims=True)

    def truth(a):
        return np.linalg.matrix_power(chain(a), 200)[:, 0]

    def step(x, a):
        return normalise(chain(a) @ x)

    return do.Remedy(lambda a: pf.fixed_point(step, np.full(4, 0.25), a).x, truth)


case = Case("singular_fixed_point", "scale", traced(stationary(lambda x: x).ours, PLAIN))
case["Normalise x in each step"] = stationary(lambda x: x / x.sum()).at(PLAIN)

MPS = gaussian(rng, (3, 2, 3))


def matched(**settings):
    def ours(new):
        return abs(pf.match_gauge(new, MPS[::-1, :, ::-1], **settings).g)

    return do.Remedy(ours, lambda _: np.eye(3)[::-1])


case = Case("other_state", "match_gauge", lambda: matched().ours(MPS + 1e-3))
case["Let the spectra converge further"] = matched().value_at(MPS + 1e-9, 1e-8)
case["raise tol"] = matched(tol=1e-2).value_at(MPS + 1e-3, 1e-2)


@pytest.mark.parametrize(
    ("case", "words"),
    [pytest.param(c, words, id=f"{c.kind}-{c.name}-{words}") for c in CASES for words in c],
)
@pytest.mark.slow
def test_the_advice_works_under_jit(case, words):
    """Any warning of the remedy fails the test, as everywhere in the suite."""
    assert words in case.message
    case[words]()


@cache
def everything():
    """The globals of all the modules in the package."""
    found = []
    for module in pkgutil.walk_packages(pf.__path__, "pyfactor."):
        try:
            found += vars(importlib.import_module(module.name)).values()
        except ModuleNotFoundError as error:
            if error.name not in ("cupy", "torch"):
                raise
    return found


def test_every_kind_has_a_case():
    found = (x for own in everything() for x in (own if type(own) is list else [own]))
    kinds = {x.kind for x in found if type(x).__name__ == "Problem"}
    assert kinds == {case.kind for case in CASES if case}


@pytest.mark.slow
def test_every_function_that_a_message_names_is_tried():
    def functions(text):
        return set(re.findall(r"\w+", text)) & set(pf.__all__)

    for case in CASES:
        tried = " ".join(words for other in CASES if other.kind == case.kind for words in other)
        assert functions(case.message) <= functions(tried), case.message


def test_every_form_that_a_rule_recommends_is_in_a_case():
    forms = {getattr(x, "other_form", None) for x in everything() if isinstance(x, type)}
    forms = {form for form in forms if isinstance(form, str)}
    messages = " ".join(case.message for case in CASES)
    assert forms
    assert {form for form in forms if form.replace("...", "1e-13") not in messages} == set()


def test_a_harmless_matrix_silences_the_branch_that_vmap_does_not_take():
    """The remedy that docs/gradients.md gives for this false alarm."""

    def top(a):
        return jnp.sum(do.kept_part(1, 1).ours(a))

    def plain(a, use):
        return jax.lax.cond(use, top, jnp.sum, a)

    def guarded(a, use):
        return jax.lax.cond(use, lambda a: top(jnp.where(use, a, harmless)), jnp.sum, a)

    harmless, use = np.diag([2.0, 1.0]), np.array([True, False])
    a = np.stack([np.diag([3.0, 1.0]), np.eye(2)])
    expected = [[[1, 1.5], [1.5, 0]], [[1, 1], [1, 1]]]  # Off the diagonal, s₁/(s₁ − s₂).
    with warns(pf.DegeneracyWarning, "cuts through repeated values"):
        jax.jit(jax.vmap(jax.jacfwd(plain)))(a, use).block_until_ready()
    assert_close(jax.jit(jax.vmap(jax.jacfwd(guarded)))(a, use), expected, 1e-14)
    assert_close(jax.jit(jax.vmap(jax.grad(plain)))(a, use), expected, 1e-14)
