"""Views of arrays and tensors are ordinary input, and none is modified."""

import itertools

import jax
import numpy as np
import pytest
import scipy.linalg

import pyfactor as pf
from pyfactor._backends import backend_of
from tests.support.functions import call_on, every_function
from tests.support.helpers import adjoint, assert_close, floats, gaussian
from tests.support.places import CUPY, host


def views_of(base):
    """Of a `[2, 9, 9]` array."""
    yield base[0, 1:5, 3:7]
    yield base[1, :8:2, :4].T
    yield base[0, :4, :4].imag
    if hasattr(base, "is_conj"):  # A tensor has no negative steps, but lazy conjugates and signs.
        yield from (
            base[:, :4, :4].mH,
            base[0, :4, :4].conj().imag,
            base[0, :4, :4].expand(3, 4, 4),
        )
        return
    xp = backend_of(base).xp
    yield base[::-1, 5:1:-1, 8:0:-2]
    yield xp.asfortranarray(base[:, :4, :4])
    yield xp.broadcast_to(base[0, :4, :4], (3, 4, 4))


def frozen(x):
    if isinstance(x, np.ndarray):
        x.flags.writeable = False
    return x


@every_function
def test_a_view_is_factored_like_its_copy(name, untraced_place, rng):
    call, original = call_on(untraced_place, name), gaussian(rng, (2, 9, 9), np.complex128)
    base = frozen(untraced_place(original))
    for view in views_of(base):
        copy = np.ascontiguousarray(host(view))
        found, expected = call.pushforward(view, view), call.pushforward(copy, copy)
        assert {type(x) for x in jax.tree.leaves(found) if x.ndim} == {type(base)}
        for x, y in zip(floats(found), floats(expected), strict=True):
            np.testing.assert_allclose(x, y, atol=1e-10 * abs(y).max(initial=1))
    np.testing.assert_array_equal(host(base), original)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("batch", [0, slice(None)])
def test_a_triangular_corner_of_a_larger_matrix(batch, dtype, untraced_place, rng):
    original = gaussian(rng, (2, 9, 9), dtype) + 6 * np.eye(9, dtype=dtype)
    base = frozen(untraced_place(original))
    rows = np.s_[1::2] if untraced_place.torch else np.s_[7:3:-1]
    t, columns = base[batch, :4, :4], base[batch, rows, 4::2]
    for side, lower, flip in itertools.product(("left", "right"), *[(False, True)] * 2):
        b = columns if side == "left" else columns.swapaxes(-1, -2)
        x = host(pf.solve_triangular(t, b, side=side, lower=lower, adjoint=flip))
        used = (np.tril if lower else np.triu)(host(t))
        used = adjoint(used) if flip else used
        assert_close(used @ x if side == "left" else x @ used, b, 50 * np.finfo(dtype).eps)
    np.testing.assert_array_equal(host(base), original)


def test_a_pullback_outlives_writes_to_its_input_and_its_result(untraced_place, rng):
    original = gaussian(rng, (4, 5))
    a = untraced_place(original)
    out, back = pf.pullback(pf.svd_trunc, a, 1)
    a[...], out.u[...] = 0, 0
    u, _, vh = scipy.linalg.svd(original)
    assert_close(back((None, untraced_place([1.0]), None, None)), np.outer(u[:, 0], vh[0]), 1e-13)


@pytest.mark.gpu(cupy=True)
def test_cupy_work_stays_on_the_current_stream(rng):
    import cupy

    original = gaussian(rng, (256, 256))
    with cupy.cuda.Stream(non_blocking=True):
        a, delay = CUPY(np.zeros_like(original)), cupy.ones((4096, 4096))
        source = CUPY(original)
        # On any other stream, the factorization would overtake this and see zeros.
        a += source * ((delay @ delay)[0, 0] / 4096)
        s = pf.svd_vals(a)
        assert s.device == a.device
        assert_close(s, scipy.linalg.svdvals(original), 1e-13)
