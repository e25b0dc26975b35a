"""A probe, or a look at the arguments, names what is wrong with an operator."""

import numpy as np
import pytest

import pyfactor as pf
from tests.operators.support import operator

A = np.random.default_rng(0).normal(size=(20, 20, 2)) @ [1, 1j]
H = A + A.conj().T


def applying(apply, shape=(20, 20), dtype=complex, **keywords):
    return pf.Operator(apply, shape=shape, dtype=dtype, **keywords)


@pytest.mark.parametrize(
    ("f", "a", "message"),
    [
        (pf.eig_trunc, applying(lambda x: A @ x + 1), "not linear"),
        (pf.eig_trunc, applying(lambda x: A @ x.conj()), "not linear"),
        (pf.eig_trunc, applying(lambda x: np.roll(x, 1)), "mixes the columns"),
        (pf.eigh_trunc, operator(A), "not Hermitian"),
        (pf.eigh_trunc, operator(A + A.T), "not Hermitian"),
        (pf.eigh_subspace, operator(H + 1e-5 * A), "not Hermitian"),
        (pf.eigh_subspace, pf.Product(H, H.conj()), "not Hermitian"),
        (pf.svd_trunc, operator(A, adjoint=lambda y, a: a.T @ y), "adjoint is wrong"),
        (pf.svd_trunc, operator(A, adjoint=None), "give the Operator an adjoint"),
        (pf.eig_trunc, applying(lambda x: A @ x, (21, 21)), "Check the operator's shape"),
        (pf.eig_trunc, applying(lambda x: A[1:] @ x), r"to one of shape \(20, 3\)"),
        (pf.eig_trunc, applying(lambda x: None), "but gave NoneType"),
        (pf.eig_trunc, applying(lambda x: A @ x, dtype=float), "gave complex128"),
        (pf.eig_trunc, applying(lambda x: x, dtype="float16"), "dtype is 'float16'"),
        (pf.eig_trunc, applying(lambda x: x * np.nan), "NaN or infinity"),
        (pf.eigh_trunc, operator(A[1:]), r"of shape \(n, n\)"),
        (pf.svd_trunc, pf.Product(A, A[1:]), "have no product"),
        (pf.svd_trunc, pf.Product(np.stack([A] * 2), np.stack([A] * 3)), "do not broadcast"),
        (pf.svd_trunc, pf.Product(A, operator(A.astype("complex64"))), "less precision"),
        (pf.left_null_trunc, operator(A), "got Operator"),
    ],
)
def test_a_bad_operator(f, a, message):
    with pytest.raises((TypeError, ValueError), match=message):
        f(a, 2)


@pytest.mark.parametrize(
    ("trunc", "options", "message"),
    [
        (pf.trunctol(rtol=0.1), {}, "needs a truncrank"),
        (0, {}, "needs a truncrank"),
        (3 & pf.truncerror(rtol=0.1), {}, "no truncerror"),
        (pf.truncrank(2, "smallest_magnitude"), {}, "finds only"),
        (pf.truncrank(2, "smallest") & pf.trunctol(rtol=0.1), {}, "finds only"),
        (2, {"broadening": 1e-9}, "finds only"),
        (2, {"alg": "full"}, "alg='full' is not one of"),
        (2, {"backend": "julia"}, "takes no operator"),
        (2, {"max_products": 0}, "positive integer"),
        (2, {"max_products": 2.5}, "positive integer"),
        (2, {"residual_tol": -1}, "not negative"),
        (2, {"guess": np.ones((3, 2))}, "guess must be"),
    ],
)
def test_what_does_not_go_with_an_operator(trunc, options, message):
    with pytest.raises(ValueError, match=message):
        pf.eigh_trunc(operator(H), trunc, **options)


@pytest.mark.parametrize("shape", [3, (3,), (3, 2.0), (3, 0)])
def test_a_bad_shape(shape):
    with pytest.raises((TypeError, ValueError), match="shape must be"):
        applying(abs, shape)


def test_an_error_that_is_not_known_takes_no_cotangent():
    with pytest.raises(ValueError, match="takes no cotangent"):
        pf.pullback(pf.eigh_trunc, operator(H), 1)[1]((None, None, {"error": 1.0}))


def test_a_function_may_overwrite_its_block():
    def apply(x):
        x *= np.arange(40.0)[:, None]
        return x

    assert abs(pf.eig_trunc(applying(apply, (40, 40)), 1).w[0] - 39) < 1e-12
