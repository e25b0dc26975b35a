"""With `align`, a subspace form moves continuously, and nothing else changes."""

from functools import partial

import jax
import numpy as np
import pytest
import scipy.linalg

import pyfactor as pf
from tests.support.helpers import (
    adjoint,
    assert_close,
    gaussian,
    inner,
    isometry,
    warns,
    with_eigenvalues,
)
from tests.support.places import host

TRIPLET = [3, 2, 2, 2, 1, 0.5, 0.2, 0.1]
FORMS = {
    "eigh_subspace": partial(pf.eigh_subspace, trunc=4),
    "operator": lambda a, **k: pf.eigh_subspace(pf.Product(a, a), 4, **k),
    "left_orth": lambda a, **k: pf.left_orth(a[..., :5], **k),
    "right_orth": lambda a, **k: pf.right_orth(a[..., :5, :], **k),
    "oblique_projectors": lambda a, **k: pf.oblique_projectors(a, a, 4, **k),
    **{
        f"svd_split{powers}": partial(pf.svd_split, trunc=4, powers=powers)
        for powers in [(0.5, 0.5), (1, 0), (0, 1), (-0.5, -0.5), (-1, 1)]
    },
}


def turned(out, g):
    left, right = out[:2]
    return out._make(
        [
            left @ g,
            adjoint(g) @ right @ (g if "b" in out._fields else np.eye(right.shape[-1])),
            *out[2:],
        ]
    )


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("whole", [True, False], ids=["result", "left"])
def test_a_nearby_batch_comes_in_the_earlier_basis(name, dtype, whole, untraced_place, rng):
    a, eps = (
        np.stack([with_eigenvalues(rng, TRIPLET, dtype) for _ in range(2)]),
        np.finfo(dtype).eps,
    )
    noise, first = gaussian(rng, a.shape, dtype), host(FORMS[name](untraced_place(a)))
    old = turned(first, isometry(rng, *[first[0].shape[-1]] * 2, dtype).astype(dtype))
    earlier = old._make([*map(untraced_place, old[:2]), *old[2:]])
    new = FORMS[name](
        untraced_place(a + 10 * eps * (noise + adjoint(noise))),
        align=earlier if whole else earlier[0],
    )
    for x, y in zip(new[:2], old[:2], strict=True):
        assert_close(x, y, 3000 * eps)


def test_the_turn_is_that_of_procrustes(place, rng):
    a, target = gaussian(rng, (7, 9), complex), gaussian(rng, (7, 3), complex)
    left = pf.svd_split(a, 3).left
    expected = left @ scipy.linalg.orthogonal_procrustes(left, target)[0]
    assert_close(pf.svd_split(place(a), 3, align=place(target)).left, expected, 1e-13)


def test_tied_pivots_flip_no_sign(rng):
    a = gaussian(rng, (8, 8))
    a = a + a.T + (a + a.T)[::-1, ::-1]
    old = pf.eigh_subspace(a, 4)
    for _ in range(10):
        assert_close(
            pf.eigh_subspace(a + 1e-7 * gaussian(rng, a.shape), 4, align=old).p, old.p, 1e-5
        )


@pytest.mark.parametrize("name", FORMS)
def test_zeros_mean_that_there_is_none_yet(name, rng):
    plain = FORMS[name](a := with_eigenvalues(rng, np.arange(1.0, 9)))
    for nothing in 0 * plain[0], np.nan * plain[0], plain[0][:, :0]:
        assert_close(FORMS[name](a, align=nothing)[0], plain[0], 1e-14)


@pytest.mark.parametrize("trim", [False, True])
def test_padding_stays_in_its_place_as_the_rank_changes(trim, rng):
    q, g, trunc = isometry(rng, 8, 8), isometry(rng, 3, 3), 5 & pf.trunctol(atol=1e-3)
    three, four = ((q * [3, 2, 2, s, 0, 0, 0, 0]) @ q.T for s in (0, 0.1))
    old = np.pad(q[:, :3] @ g, [(0, 0), (0, 0 if trim else 2)])
    grown = pf.eigh_subspace(four, trunc, align=old, trim=trim)
    assert_close(grown.p[:, :3], old[:, :3], 1e-13)
    assert_close(abs(grown.p[:, 3]), abs(q[:, 3]), 1e-13)
    shrunk = pf.eigh_subspace(three, trunc, align=grown, trim=trim)
    assert_close(shrunk.p, old, 1e-13)
    assert not grown.p[:, 4:].any() and not shrunk.p[:, 3:].any() and not shrunk.b[3:].any()


def test_the_small_values_of_a_graded_split_are_aligned_too(rng):
    a = with_eigenvalues(rng, 0.01 ** np.arange(8))
    for powers in (1, 0), (0.5, 0.5):
        old = turned(pf.svd_split(a, 5, powers), isometry(rng, 5, 5))
        assert_close(pf.svd_split(a, 5, powers, align=old.left).right, old.right, 1e-6)


@pytest.mark.parametrize("whole", [True, False], ids=["result", "left"])
def test_sectors(whole, place, rng):
    blocks = {
        "a": with_eigenvalues(rng, TRIPLET),
        "b": with_eigenvalues(rng, [2, 2, 0.3]),
        "c": np.eye(2) / 9,
    }
    first = pf.svd_split_blocks(blocks, 6)
    turns = {
        k: scipy.linalg.block_diag(isometry(rng, r, r), np.eye(first.left[k].shape[1] - r))
        for k, r in first.info.rank.items()
    }
    left, right = (
        {k: f(k, g) for k, g in turns.items()}
        for f in (lambda k, g: first.left[k] @ g, lambda k, g: g.T @ first.right[k])
    )
    blocks, *earlier = jax.tree.map(place, (blocks, left, right))
    new = pf.svd_split_blocks(
        blocks, 6, align=pf.SectorSplit(*earlier, None) if whole else earlier[0]
    )
    for key in "abc":
        assert abs(host(new.left[key]) - left[key]).max() < 1e-13
        assert abs(host(new.right[key]) - right[key]).max() < 1e-13


def test_it_serves_as_the_guess(rng):
    a = with_eigenvalues(rng, 1 / np.arange(1.0, 201))
    for f in (
        partial(pf.svd_split, alg="partial"),
        lambda a, k, **kw: pf.oblique_projectors(a, a, k, **kw),
    ):
        cold = f(a, 8)
        assert f(a, 8, align=cold[0]).info.products < cold.info.products


@pytest.mark.parametrize("f", [pf.svd_split, pf.svd_split_blocks])
def test_derivatives_with_no_tracing_are_unchanged(f, rng):
    a, (w, da), target = (
        with_eigenvalues(rng, TRIPLET, complex),
        gaussian(rng, (2, 8, 8), complex),
        gaussian(rng, (8, 4), complex),
    )
    (left, right, _), back = pf.pullback(f, a, 4, align=target)
    gradient = back((w @ adjoint(right), adjoint(left) @ w, None))
    (u, vh, _), (du, dvh, _) = pf.pushforward(f, a, da, 4)
    assert_close(inner(gradient, da), inner(w, du @ vh + u @ dvh), 1e-12)
    (u, vh, _), (du, dvh, _) = pf.pushforward(f, a, da, 4, align=target)
    assert_close(u, left, 1e-14)
    assert_close(inner(gradient, da), inner(w, du @ vh + u @ dvh), 1e-12)
    with warns(pf.GaugeWarning, "rotates the new bond"):
        back((w[:, :4], None, None))


@pytest.mark.parametrize("shape", [(7, 4), (3, 8, 4), (8,)])
def test_an_earlier_factor_of_the_wrong_shape(shape):
    for f in partial(pf.left_orth), partial(pf.svd_split, trunc=4):
        with pytest.raises(ValueError, match=r"align|guess"):
            f(np.eye(8), align=np.ones(shape))


def cell(rng, bonds, dtype):
    """Old tensors, and new ones in another gauge and with other phases."""
    ends = [*zip(bonds, bonds[1:] + bonds[:1], strict=True)]
    old = [
        gaussian(rng, (m, 3, n), dtype)
        * np.logspace(0, -6, n)
        * np.logspace(0, -6, m)[:, None, None]
        for m, n in ends
    ]
    turns, phase = (
        [isometry(rng, n, n, dtype) for n in bonds],
        np.exp(1j) if np.dtype(dtype).kind == "c" else -1,
    )
    new = [
        phase * np.einsum("ia,asb,jb->isj", g, x, h.conj())
        for g, x, h in zip(turns, old, turns[1:] + turns[:1], strict=True)
    ]
    return [x.astype(dtype) for x in new], [x.astype(dtype) for x in old]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("bonds", [[1], [3], [16], [5, 8], [6, 4, 7]], ids=str)
def test_match_gauge(dtype, bonds, untraced_place, rng):
    new, old = cell(rng, bonds, dtype)
    g, info = host(pf.match_gauge([*map(untraced_place, new)], [*map(untraced_place, old)]))
    limit = 1000 * np.finfo(dtype).eps
    for i, (x, y) in enumerate(zip(new, old, strict=True)):
        found = np.einsum("ai,asb,bj->isj", g[i].conj(), x, g[(i + 1) % len(g)])
        assert_close(found, info.phase[i] * y, limit)
        assert_close(adjoint(g[i]) @ g[i], np.eye(bonds[i]), 100 * np.finfo(dtype).eps)
    assert info.residual < limit and g[0].dtype == dtype


def test_match_gauge_of_padded_tensors_under_jit(jax_place, rng):
    new, old = (np.pad(x[0], [(0, 2), (0, 0), (0, 2)]) for x in cell(rng, [6], float))
    g, info = host(jax.jit(pf.match_gauge)(jax_place(new), jax_place(old)))
    assert_close(np.einsum("ai,asb,bj->isj", g, new, g), -old, 1e-13)
    assert info.phase == -1


def test_match_gauge_of_other_states_warns_and_of_other_shapes_refuses(rng):
    (new,), (old,) = cell(rng, [6], complex)
    for other in old + 0.01 * gaussian(rng, old.shape), 2 * old, np.nan * old:
        with warns(pf.GaugeWarning, "not the same state"):
            pf.match_gauge(new, other)
    for pair in (new, old[:, :2]), (new[1:], old[1:]), ([], []), (new[0], old[0]):
        with pytest.raises(ValueError, match="expected two tensors"):
            pf.match_gauge(*pair)
