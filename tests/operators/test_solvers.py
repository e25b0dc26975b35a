"""The iterative solvers and their derivatives, against dense routines and finite differences."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from hypothesis import given, settings
from hypothesis import strategies as st

import pyfactor as pf
from tests.operators.support import (
    EIG,
    FORMS,
    LOWEST,
    SVD,
    Form,
    formed,
    named,
    noise_like,
    operator,
    similar,
)
from tests.support.helpers import (
    adjoint,
    assert_close,
    gaussian,
    inner,
    recorded,
    slope,
    warns,
    with_eigenvalues,
)
from tests.support.places import host

every_form = pytest.mark.parametrize("form", FORMS, ids=named)


def gradient(form, a, w, **options):
    out, back = pf.pullback(form.f, a, **form.keywords, **options)
    bar = back(form.cotangents(out, w))
    return formed(bar) if isinstance(bar, pf.Product) else bar


def expected_slope(form, a, da, w):
    a, da = (x.astype(np.result_type(x, float)) for x in (a, da))
    return slope(lambda x: inner(w, form.reference(x)), a, da)


@every_form
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
@pytest.mark.parametrize("n", [6, 90])
def test_an_operator_gives_what_the_dense_routine_does(form, dtype, n, untraced_place, rng):
    a = form.matrix(rng, n, dtype)
    out = form.f(operator(untraced_place(a)), **form.keywords)
    eps = np.finfo(dtype).eps
    assert_close(form.rebuilt(host(out)), form.reference(a), 2000 * eps)
    assert out.info.error is None and float(out.info.residual) < 300 * eps
    assert bool(out.info.partial) == (n > 6 or form.kind == "eig")


@every_form
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("head", [(3, 2, 1.5), (2, 2, 2)], ids=["distinct", "repeated"])
def test_the_gradient_is_exact_and_stays_in_factors(form, dtype, head, rng):
    a = form.matrix(rng, 90, dtype, head)
    w, da = gaussian(rng, a.shape, dtype), noise_like(rng, a)
    if form.kind == "eig" and head[0] == head[1]:
        # A vector of values cannot carry how they split, but their projector has a gradient.
        out, back = pf.pullback(form.f, operator(a), **form.keywords)
        found = back((None, w @ out.left, adjoint(w) @ out.v, None))
        # A shift by 1 adds that projector to the kept part.
        expected = expected_slope(form, a + np.eye(90), da, w) - expected_slope(form, a, da, w)
    else:
        out, back = pf.pullback(form.f, operator(a), **form.keywords)
        found, expected = back(form.cotangents(out, w)), expected_slope(form, a, da, w)
    assert found.factors[0].shape[1] <= 12
    assert_close(inner(formed(found), da), expected, 1e-7)


@pytest.mark.parametrize("form", [LOWEST, EIG], ids=named)
def test_with_no_checks_the_gradient_is_the_same(form, rng):
    a, w = form.matrix(rng, 90, complex), gaussian(rng, (90, 90), complex)
    assert_close(gradient(form, operator(a), w, gauge_tol=0), gradient(form, a, w), 1e-11)


@every_form
def test_the_pushforward_is_the_adjoint_of_the_pullback(form, rng):
    a = form.matrix(rng, 70, complex)
    w, da = gaussian(rng, a.shape, complex), noise_like(rng, a)
    out, moved = pf.pushforward(form.f, operator(a), operator(da), **form.keywords)
    pushed = sum(map(inner, form.cotangents(out, w)[:-1], moved[:-1]))
    assert_close(pushed, inner(gradient(form, operator(a), w), da), 1e-11)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    form=st.sampled_from(FORMS),
    head=st.lists(st.sampled_from([3, 2, 1.5 + 1e-11, 1.5]), min_size=5, max_size=5),
    k=st.integers(1, 4),
    n=st.sampled_from([7, 30, 100]),
    dtype=st.sampled_from([float, complex]),
    scale=st.sampled_from([1, 1e-30, 1e30]),
    as_product=st.booleans(),
    seed=st.integers(0, 99),
)
def test_a_gradient_is_exact_or_loud(form, head, k, n, dtype, scale, as_product, seed):
    rng, form, head = np.random.default_rng(seed), form._replace(k=k), sorted(head)[::-1]
    a = form.matrix(rng, n, dtype, head)
    w, da = gaussian(rng, a.shape, dtype), noise_like(rng, a)
    given = pf.Product(a * scale, np.eye(a.shape[1])) if as_product else operator(a * scale)
    with recorded() as found:
        bar = gradient(form, given, w)
    ties = -np.diff(head) < 1e-6
    if ties[k - 1]:
        assert found, "the cut goes through a multiplet"
    elif not found:
        assert_close(inner(bar[0] if as_product else bar, da), expected_slope(form, a, da, w), 1e-6)
    else:
        assert form.kind == "eig" and ties[:k].any(), found[0].message


@pytest.mark.parametrize("form", [LOWEST, EIG], ids=named)
def test_a_twin_of_the_one_kept_value_is_found_though_the_loss_uses_no_vector(form, rng):
    a, trunc = form.matrix(rng, 200, float, (2, 2)), pf.truncrank(1, form.which)
    for f in (pf.eigh_trunc, pf.eigh_subspace) if form is LOWEST else (pf.eig_trunc,):
        back = pf.pullback(f, operator(a), trunc)[1]  # The lowest value is zero.
        with warns(pf.DegeneracyWarning, "cuts through repeated values"):
            back((None, None, {"values": np.ones(1)}))


@pytest.mark.parametrize("dense", [False, True])
def test_a_multiplet_at_the_lowest_end_is_dropped_whole(dense, rng):
    a = LOWEST.matrix(rng, 120, complex, (3, 1.5, 1.5, 1.5))
    w, da = gaussian(rng, a.shape, complex), noise_like(rng, a)
    trunc = pf.truncrank(3, "smallest", multiplet_tol=1e-6)
    out, back = pf.pullback(pf.eigh_subspace, a if dense else operator(a), trunc, alg="partial")
    assert out.info.rank == 1 and out.info.partial
    bar = back(LOWEST.cotangents(out, w))
    expected = expected_slope(LOWEST._replace(k=1), a, da, w)
    assert_close(inner(bar if dense else formed(bar), da), expected, 1e-8)


@pytest.mark.parametrize("form", [LOWEST, Form("eigh", "largest"), EIG], ids=named)
@pytest.mark.parametrize("alg", ["partial", "partial_only"])
def test_a_batch_of_dense_matrices_iterates_on_request(form, alg, untraced_place, rng):
    a = np.stack([form.matrix(rng, 100, float, head) for head in ((3, 2, 1.5), (1.3, 1.2, 1.1))])
    out = host(form.f(untraced_place(a), **form.keywords, alg=alg))
    assert out.info.partial.all()
    assert_close(form.rebuilt(out), np.stack([*map(form.reference, a)]), 1e-12)
    if form.kind == "eigh":
        assert_close(out.info.error, np.linalg.norm(a - form.rebuilt(out), axis=(1, 2)), 1e-12)


def test_a_large_dense_ground_state_iterates_by_itself_and_falls_back_if_that_is_slow(rng):
    values, trunc = np.linspace(0, 1, 1800), pf.truncrank(1, "smallest")
    easy = pf.eigh_trunc(np.diag(values - (values == 0)), trunc)
    hard = pf.eigh_trunc(np.diag(values**3), trunc)
    assert easy.info.partial and not hard.info.partial and hard.info.products > 0
    assert abs(easy.w[0] + 1) < 1e-14 and hard.w[0] == 0


@pytest.mark.parametrize("k", [1, 2, 3, 5])
def test_conjugate_pairs_of_a_real_operator(k, rng):
    pairs = [z for r in np.linspace(2, 0.5, 40) for z in r * np.exp([1j * r * 7, -1j * r * 7])]
    a = similar(rng, [z.real + 1j * abs(z.imag) * (-1) ** i for i, z in enumerate(pairs)], float)
    blocks = []
    op = pf.Operator(lambda x: blocks.append(x.dtype) or a @ x, shape=a.shape, dtype=float)
    w, v, _ = pf.eig_trunc(op, k)
    expected = sorted(np.linalg.eigvals(a), key=lambda z: (-round(abs(z), 9), -z.imag))[:k]
    assert_close(w, expected, 1e-12)
    assert_close(a @ v, v * w, 1e-12)
    assert set(blocks) == {np.dtype(float)}


@every_form
@pytest.mark.parametrize("rank", [0, 2, 80])
def test_an_invariant_subspace_does_not_stop_the_solver(form, rank):
    a = np.diag([1.0] * rank + [0.0] * (80 - rank))
    out = form.f(operator(a), pf.truncrank(3, form.which))
    expected = np.sort(a.diagonal())[:: 1 if form.which == "smallest" else -1][:3]
    assert abs(out.info.values - expected).max() < 1e-13


@every_form
def test_a_guess_saves_products_and_a_wrong_one_does_no_harm(form, rng):
    a = form.matrix(rng, 150, float, (1.2, 1.15, 1.1))
    cold = form.f(operator(a), **form.keywords)
    assert form.f(operator(a), **form.keywords, guess=cold).info.products < cold.info.products
    d = np.diag(form.values(150, (1.2, 1.15, 1.1)))
    assert_close(form.kept(operator(d), guess=np.eye(150)[:, 1:4]), form.reference(d), 1e-11)


@every_form
def test_the_work_can_be_bounded_and_the_accuracy_loosened(form, rng):
    a, trunc = form.matrix(rng, 300, float, (1.05, 1.04, 1.03)), pf.truncrank(3, form.which)
    tight, loose = (form.f(operator(a), trunc, residual_tol=tol).info for tol in (0, 1e-5))
    assert loose.products < tight.products and tight.residual < 1e-13 < loose.residual < 1e-5
    with warns(pf.ConvergenceWarning, "Raise max_products"):
        short = form.f(operator(a), trunc, max_products=20).info
    assert short.products <= 20 and short.residual > 1e-5


def test_a_derivative_that_runs_out_of_products_says_so(rng):
    a = with_eigenvalues(rng, np.linspace(0, 1, 200))
    with recorded():
        out, back = pf.pullback(LOWEST.f, operator(a), **LOWEST.keywords, max_products=30)
    with warns(pf.ConvergenceWarning, "the iteration for the derivative"):
        back(LOWEST.cotangents(out, gaussian(rng, a.shape)))


def test_a_jordan_block_at_the_cut_is_loud(rng):
    t = np.diag(EIG.values(60, (2, 2))) + np.diag(np.eye(59)[0], 1)
    basis = np.linalg.qr(gaussian(rng, (60, 60)))[0]
    with warns(pf.PyfactorWarning):
        pf.pullback(pf.eig_trunc, operator(basis @ t @ basis.T), 1)[1]((np.ones(1), None, None))


@pytest.mark.parametrize("dtype", [float, complex])
def test_left_vectors_of_a_dense_matrix(dtype, untraced_place, rng):
    a = EIG.matrix(rng, 6, dtype)
    w, da = gaussian(rng, a.shape, complex), noise_like(rng, a)
    out, back = pf.pullback(pf.eig_trunc, untraced_place(a), 3, left=True)
    assert_close(adjoint(host(out.left)) @ host(out.v), np.eye(3), 1e-13)
    bars = (*map(untraced_place, EIG.cotangents(host(out), w)[:3]), None)
    assert_close(inner(da, host(back(bars))), expected_slope(EIG, a, da, w), 1e-9)
    moved = host(
        pf.pushforward(pf.eig_trunc, untraced_place(a), untraced_place(da), 3, left=True)[1]
    )
    assert_close(moved.left, slope(lambda x: pf.eig_trunc(x, 3, left=True).left, a, da), 1e-9)


@pytest.mark.parametrize(
    "wrap", [scipy.sparse.csr_array, scipy.sparse.coo_matrix, scipy.sparse.linalg.aslinearoperator]
)
@pytest.mark.parametrize("form", [SVD, LOWEST, EIG], ids=named)
def test_scipy_s_matrices_are_taken_as_they_are(wrap, form, rng):
    a = form.matrix(rng, 40, complex)
    assert_close(form.kept(wrap(a)), form.reference(a), 1e-12)


def test_a_ground_state_takes_about_as_many_products_as_arpack_s():
    hops, counts = scipy.sparse.diags([1, 1], [-1, 1], (400, 400), dtype=int), []
    a = hops + scipy.sparse.diags(np.arange(400) % 17 - 9 * (np.arange(400) == 0), dtype=int)
    counting = scipy.sparse.linalg.LinearOperator(
        a.shape, lambda x: counts.append(1) or a @ x, dtype=float
    )
    theirs, budget = (
        scipy.sparse.linalg.eigsh(counting, 1, which="SA", v0=np.ones(400))[0],
        len(counts),
    )
    assert_close(pf.eigh_trunc(counting, pf.truncrank(1, "smallest")).w, theirs, 1e-13)
    assert len(counts) - budget <= 1.5 * budget
