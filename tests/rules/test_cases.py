"""Inputs that break other libraries, each with its right answer, and their relatives.

The expected values come from closed forms, or from central differences at 60 digits.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pyfactor as pf
from tests.support.functions import BY_NAME, keep
from tests.support.helpers import (
    adjoint,
    assert_close,
    gaussian,
    inner,
    isometry,
    recorded,
    relative_error,
    warns,
    with_eigenvalues,
    with_singular_values,
)
from tests.support.places import NUMPY, host
from tests.support.second_order import MODES, Curvature, forward_over_reverse
from tests.support.views import View

W2, W3, W4 = (np.arange(1.0, n * n + 1).reshape(n, n) for n in (2, 3, 4))


def exp(x):
    return np.e**x


def gradient(place, f, view, a, weight, *arguments, **keywords):
    """Of `⟨weight, view(f(a))⟩`, by the way that a user of this place would take."""
    a = place(a)
    if isinstance(a, jax.Array):
        grad = jax.grad(lambda a: inner(weight, view(f(a, *arguments, **keywords))))
        # The products of the loss itself would otherwise run in TF32 on a GPU.
        with jax.default_matmul_precision("highest"):
            return host(jax.jit(grad)(a)).conj()
    out, back = pf.pullback(f, a, *arguments, **keywords)
    return host(back(jax.tree.map(place, view.cotangents(host(out), weight))))


@dataclass(frozen=True)
class Case:
    """The gradient of `⟨weight, view⟩` is `expected`, or finite with a warning `naming` a remedy.

    With both, either will do.
    """

    f: object
    a: object
    view: str
    weight: object
    expected: object = None
    naming: str | None = None
    mask: tuple | None = None
    arguments: tuple = ()
    keywords: dict = field(default_factory=dict)
    # Which unitaries carry the problem along: "any" two, the "same" on both sides, or a "left" one.
    symmetry: str = "any"

    def relative(self, rng, dtype, extra=(0, 0)):
        """A batch of the case itself and two rotations, with `extra` rows and columns."""
        (m, n), rotations = np.shape(self.a), []
        for turned in False, True, True:
            u, v = (
                isometry(rng, size + more, size, dtype) if turned else np.eye(size + more, size)
                for size, more in zip((m, n), extra, strict=True)
            )
            rotations.append((u, {"any": v, "same": u, "left": np.eye(n)}[self.symmetry]))
        moved = {
            name: np.array([u @ getattr(self, name) @ adjoint(v) for u, v in rotations], dtype)
            for name in ("a", "weight", "expected")
            if getattr(self, name) is not None
        }
        return replace(self, **moved)

    def check(self, place, tolerance=1e-13):
        view = View(self.view, self.mask, np.ndim(self.a) - 2)
        with recorded() as warned:
            found = gradient(
                place, self.f, view, self.a, self.weight, *self.arguments, **self.keywords
            )
        assert np.isfinite(found).all()
        if warned:
            assert self.naming, f"false alarm: {warned[0].message}"
            assert any(
                w.category is pf.DegeneracyWarning and self.naming in str(w.message) for w in warned
            )
        else:
            assert self.expected is not None, "no warning"
            assert_close(found, np.asarray(self.expected), tolerance)


def diag(*values):
    return np.diag(np.array(values, float))


RANK_TWO = diag(2, 1, 0, 0)
ZERO_COLUMN = np.array([[1.0, 0, 2], [3, 0, 1], [0, 0, 1], [2, 0, 5]])
SINGULAR_BLOCK = np.array([[1.0, 2, 0, 1], [2, 4, 1, 3]])
Hermitian = partial(Case, symmetry="same")

CASES = {
    "split of the identity": Case(
        pf.svd_split, np.eye(2), "left right", W2, W2, keywords={"trunc": 2}
    ),
    "svd of the identity": Case(pf.svd_compact, np.eye(2), "u s vh", W2, naming="svd_split"),
    "a kept doublet": Case(
        pf.svd_split,
        diag(2, 2, 1),
        "left right",
        W3,
        [[1, 2, 26 / 3], [4, 5, 40 / 3], [34 / 3, 44 / 3, 0]],
        keywords={"trunc": 2},
    ),
    "discarded zeros": Case(
        pf.svd_trunc,
        diag(3, 0, 0),
        "u s vh",
        W3,
        [[1, 2, 3], [4, 0, 0], [7, 0, 0]],
        keywords={"trunc": 1},
    ),
    "a ground state under a doublet": Hermitian(
        pf.eigh_full,
        diag(-3, 2, 2),
        "v m v'",
        W3,
        [[0, -0.6, -1], [-0.6, 0, 0], [-1, 0, 0]],
        mask=(1, 0, 0),
    ),
    "a kept eigenspace": Hermitian(
        pf.eigh_subspace,
        diag(2, 2, 1),
        "p b p'",
        W3,
        [[1, 3, 10], [3, 5, 14], [10, 14, 0]],
        keywords={"trunc": 2},
    ),
    "exp of the identity": Hermitian(
        pf.eigh_function,
        np.eye(2),
        "f",
        W2,
        np.e * np.array([[1, 2.5], [2.5, 4]]),
        arguments=(exp,),
        keywords={"derivative": exp},
    ),
    "polar of the identity": Case(pf.left_polar, np.eye(2), "w", W2, [[0, -0.5], [0.5, 0]]),
    "a cut through a doublet": Case(
        pf.svd_split,
        diag(3, 2, 2, 1),
        "left right",
        W4,
        naming="multiplet_tol",
        keywords={"trunc": 2},
    ),
    "qr with a zero column": Case(
        pf.qr_compact, ZERO_COLUMN, "q r", W4[:, :3], W4[:, :3], "left_orth", symmetry="left"
    ),
    "qr with a singular block": Case(
        pf.qr_compact, SINGULAR_BLOCK, "q r", W4[:2], W4[:2], "left_orth", symmetry="left"
    ),
    "orth of rank one": Case(pf.left_orth, np.outer([1.0, 2], W4[0]), "v c", W4[:2], W4[:2]),
    "the root of a kept zero": Case(
        pf.svd_split, RANK_TWO, "left right", W4, naming="trunctol", keywords={"trunc": 4}
    ),
    "a loss of the kept zeros alone": Case(
        pf.svd_split,
        RANK_TWO,
        "left right",
        diag(0, 0, 1, 1),
        naming="trunctol",
        keywords={"trunc": 4},
    ),
    "the root without the zeros": Case(
        pf.svd_split,
        RANK_TWO,
        "left right",
        W4,
        W4 - np.pad(W4[2:, 2:], (2, 0)),
        keywords={"trunc": pf.trunctol(rtol=1e-12)},
    ),
    "a dominant vector over a doublet": Hermitian(
        pf.eig_full,
        diag(3, 1, 1),
        "v m v'",
        W3,
        [[0, 0, 0], [3, 0, 0], [5, 0, 0]],
        mask=(1, 0, 0),
    ),
    "a Jordan block": Hermitian(
        pf.eig_full, 2 * np.eye(3) + np.eye(3, k=1), "v w v'", W3, naming="defective"
    ),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@every_case
def test_the_case_itself(case):
    case.check(NUMPY)


@every_case
@pytest.mark.slow
def test_a_batch_of_complex_rotations(case, place, rng):
    case.relative(rng, np.complex128).check(place)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.float32, np.complex64])
@every_case
def test_each_rotation_alone_and_in_larger_spaces(case, dtype, rng):
    extras = {"any": [(0, 0), (2, 0), (0, 2)], "same": [(0, 0)], "left": [(0, 0)]}[case.symmetry]
    if case.f is pf.left_orth:
        extras.remove((2, 0))  # A tall matrix of low rank does not determine its isometry.
    if isinstance(case.keywords.get("trunc"), pf.Truncation):
        case = replace(case, keywords={"trunc": pf.trunctol(rtol=100 * float(np.finfo(dtype).eps))})
    for extra in extras:
        batch = case.relative(rng, dtype, extra)
        for i in range(3):
            expected = None if batch.expected is None else batch.expected[i]
            alone = replace(batch, a=batch.a[i], weight=batch.weight[i], expected=expected)
            alone.check(NUMPY, 100 * np.finfo(dtype).eps)


def test_two_hundred_values_over_twelve_decades(place, rng):
    a = with_singular_values(rng, (200, 200), np.logspace(0, -12, 200))
    weight = gaussian(rng, a.shape)
    Case(pf.svd_compact, a, "u s vh", weight, weight).check(place, 1e-9)


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e25), (np.complex128, 1e170)])
def test_scales_whose_squares_are_out_of_range(dtype, scale, place, rng):
    a = with_singular_values(rng, (4, 3), (3, 2, 1), dtype)
    a = np.array([a * scale, a / scale], dtype)
    weight = gaussian(rng, a.shape, dtype)
    Case(pf.svd_compact, a, "u s vh", weight, weight).check(place, 100 * np.finfo(dtype).eps)


def test_a_large_loss_that_ignores_phases_is_silent(place, rng):
    a = with_eigenvalues(rng, (3, 2, 1, -1), np.complex64)
    weight = 1e6 * gaussian(rng, a.shape, np.complex64)
    expected = (weight + adjoint(weight)) / 2
    case = Case(pf.eigh_full, a, "v w v'", weight, expected, keywords={"fixgauge": False})
    case.check(place, 1e-5)


def test_a_small_loss_that_depends_on_phases_warns(place, rng):
    a, weight = gaussian(rng, (2, 4, 3), np.complex64)
    with warns(pf.GaugeWarning, "fixgauge=True"):
        gradient(place, pf.svd_compact, View("u"), a, 1e-3 * weight, fixgauge=False)


@pytest.mark.parametrize("name", ["eig_trunc", "eig_full"])
def test_the_curvature_of_a_dominant_vector_over_a_doublet(name, jax_place, rng):
    view = View("v m v'", (1,) if name == "eig_trunc" else (1, 0, 0))
    curvature = Curvature(BY_NAME[name].at(keep(1)), [view], forward_over_reverse, jax_place)
    for a in diag(3, 1, 1).astype(complex), with_eigenvalues(rng, (3, 1, 1), complex):
        with recorded() if name == "eig_full" else nullcontext([]) as warned:
            error = curvature.error(rng, a)
        assert "eig_trunc" in str(warned[0].message) if warned else error < 1e-12


def test_a_jordan_block_has_finite_eigenpairs(place):
    w, v = host(pf.eig_full(place(2 * np.eye(3) + np.eye(3, k=1))))
    assert_close(w, np.full(3, 2), 1e-14)
    assert_close(v[0], np.ones(3), 1e-14)


@pytest.mark.parametrize("mode", MODES)
def test_the_hessian_of_log_det_from_repeated_eigenvalues(mode, jax_place):
    product = jax.jit(mode(lambda a: jnp.log(pf.eigh_vals(a)).sum()))
    a, da = jax_place(2 * np.eye(3)), W3 + W3.T
    with recorded() as warned:
        error = relative_error(product(a, jax_place(da)), -da / 4)
    assert "eigh_function" in str(warned[0].message) if warned else error < 1e-13
    assert_close(product(a, jax_place(np.eye(3))), -np.eye(3) / 4, 1e-14)


FORMS = [
    *("qr_compact", "left_orth", "right_orth", "left_polar", "right_polar"),
    *("svd_compact", "svd_vals", "svd_trunc", "svd_split(0.5,0.5)", "svd_split(-1,0)"),
    *("eigh_full", "eigh_vals", "eigh_trunc", "eigh_subspace", "eigh_function"),
    *("eig_full", "eig_vals", "eig_trunc"),
]
NOT_FINITE = np.array([W4 + diag(np.inf, 0, 0, 0), diag(np.nan, 2, 3, 4)])


@pytest.mark.parametrize("name", FORMS)
def test_numpy_input_that_is_not_finite_is_refused(name):
    for a in NOT_FINITE:
        with pytest.raises(ValueError, match="NaN or infinity"):
            BY_NAME[name].at(keep(2))(a)


@pytest.mark.parametrize("f", [pf.svd_compact, pf.eigh_vals])
def test_jax_input_that_is_not_finite_gives_nan(f, jax_place):
    for x in jax.tree.leaves(host(f(jax_place([*NOT_FINITE, W4])))):
        assert np.isnan(x[:2]).all() and np.isfinite(x[2]).all()


@pytest.mark.parametrize("name", FORMS)
def test_empty_and_zero_matrices_have_finite_results_and_derivatives(name):
    function = BY_NAME[name]
    call = function.at(keep(2), gauge_tol=0)
    for shape in [(0, 0), (2, 2)] if function.square else [(3, 0), (0, 3), (2, 2)]:
        a = np.zeros(shape)
        for text in function.views:
            view = View(text, (1,) * min(shape))
            value = view(call(a))
            pulled = call.gradient(view, a, np.ones_like(value))
            assert pulled.shape == shape
            assert all(np.isfinite(x).all() for x in (value, pulled, call.tangent(view, a, a + 1)))


@pytest.mark.parametrize("f", [pf.qr_compact, pf.svd_compact])
def test_signs_do_not_follow_a_tiny_first_entry(f, place, rng):
    a = np.array([gaussian(rng, (4, 3))] * 2)
    a[:, 0, 0] = 1e-12, -1e-12
    for x in host(f(place(a))):
        assert_close(x[0], x[1], 1e-10)
