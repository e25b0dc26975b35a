"""The table of factorizations. A function that is listed here meets every general test."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pytest

import pyfactor as pf
from pyfactor._backends import backend_of
from tests.support import oracle
from tests.support.helpers import adjoint, inner
from tests.support.places import host

POWERS = list(itertools.product((0, 0.5, -0.5, 1, -1), repeat=2))
SHIFT, EXPONENT = 8, 0.75


class Cut(NamedTuple):
    """A strategy, and what it is known to keep."""

    trunc: object
    rank: int
    width: int
    ascending: bool = False


def keep(k):
    return Cut(k, k, k)


@dataclass(frozen=True)
class Function:
    """`views` are products of the fields that the input determines; the first rebuilds it.

    `reference(a, tie, cut, scale)` gives the oracle's fields. `spectrum` names the problem:
    "svd", "qr", "eigh", "eig", or "none" for any square matrix. `exact_at_ties` marks the subspace
    forms, and `completes` those with a null basis, which can be compared only through views.
    """

    f: Callable
    spectrum: str
    reference: Callable
    views: tuple[str, ...]
    exact_at_ties: bool = False
    truncated: bool = False
    rebuilds: bool = True
    powers: tuple | None = None
    completes: bool = False
    on_gpu: bool = True

    @property
    def name(self):
        return self.f.__name__ + ("({},{})".format(*self.powers) if self.powers else "")

    @property
    def square(self):
        return self.spectrum in ("eigh", "eig", "none")

    @property
    def pencil(self):
        return self.name.startswith("gen_")

    @property
    def branched(self):
        """These get their matrix plus `SHIFT` times its scale, to keep it off the branch cut."""
        return self.f in (pf.squareroot, pf.logarithm, pf.power)

    def at(self, cut=None, scale=1.0, **options):
        return Call(self, cut, scale, options)


def metric(n):
    """The second matrix of every pencil here: not symmetric, and exact in single precision."""
    return np.eye(n, dtype=np.float32) + (2 * np.eye(n, k=1) - np.eye(n, k=-2)).astype("f4") / 16


def _beside(a, constant):
    backend = backend_of(a)
    return backend.returned(backend.xp.asarray(constant)) if backend.device.eager else constant


def _metric_for(a):
    return _beside(a, metric(a.shape[-1]))


def whitening(n):
    """The Cholesky factor of the Hermitian part of the `metric`."""
    return np.linalg.cholesky((metric(n) + metric(n).T).astype(float) / 2)


class Call(NamedTuple):
    """A function with all its arguments but the matrix, which is about as large as `scale`."""

    function: Function
    cut: Cut | None
    scale: float
    options: dict
    place: object = None

    def _keywords(self):
        keywords = dict(self.options)
        if self.function.truncated:
            keywords["trunc"] = self.cut.trunc
        if self.function.powers:
            keywords["powers"] = self.function.powers
        if self.function.f is pf.eigh_function:
            keywords["derivative"] = partial(_bump_slope, self.scale)
        return keywords

    def _arguments(self):
        more = {pf.eigh_function: [partial(_bump, self.scale)], pf.power: [EXPONENT]}
        return more.get(self.function.f, [])

    def _shifted(self, a):
        shape, shift = getattr(a, "shape", ()), SHIFT * self.scale
        if not self.function.branched or len(shape) < 2 or shape[-1] != shape[-2]:
            return a
        if isinstance(a, pf.Diagonal):
            return pf.Diagonal(a.values + shift)
        diagonal = _beside(a, np.eye(shape[-1], dtype=bool))
        return backend_of(a).returned(backend_of(a).xp.where(diagonal, a + shift, a))

    def on(self, place):
        """The same call, which moves its arrays to `place` and its results back."""
        return self._replace(place=place)

    def _moved(self, tree):
        return jax.tree.map(self.place, tree) if self.place else tree

    def _fetched(self, tree):
        if not self.place:
            return tree
        assert {type(x) for x in jax.tree.leaves(tree) if x.ndim} <= {type(self.place([0]))}
        return host(tree)

    def __call__(self, a):
        a = self._shifted(self._moved(a))
        arrays = [a, _metric_for(a)] if self.function.pencil else [a]
        return self._fetched(self.function.f(*arrays, *self._arguments(), **self._keywords()))

    def pullback(self, a):
        a, pencil = self._shifted(self._moved(a)), self.function.pencil
        arrays = (a, _metric_for(a)) if pencil else a
        out, back = pf.pullback(self.function.f, arrays, *self._arguments(), **self._keywords())

        def back_to_a(cotangents):
            gradient = self._fetched(back(self._moved(cotangents)))
            return gradient[0] if pencil else gradient

        return self._fetched(out), back_to_a

    def pushforward(self, a, da):
        a, da = self._shifted(self._moved(a)), self._moved(da)
        arrays = [(a, _metric_for(a)), (da, None)] if self.function.pencil else [a, da]
        both = pf.pushforward(self.function.f, *arrays, *self._arguments(), **self._keywords())
        return self._fetched(both)

    def gradient(self, view, a, weight):
        out, back = self.pullback(a)
        return back(view.cotangents(out, weight))

    def tangent(self, view, a, da):
        return view.tangent(*self.pushforward(a, da))

    def loss(self, view):
        return lambda a, weight: inner(view(self(a)).conj(), weight.conj())

    def reference(self, dtype):
        tie = float(np.finfo(dtype).eps) ** 0.5
        return lambda a: self.function.reference(a, tie, self.cut, self.scale)

    def true_tangent(self, view, a, da):
        return oracle.derivative(lambda x: view(self.reference(a.dtype)(x)), a, da)


def _bump(scale, x):
    """Rational, so that every library can evaluate it."""
    return (x + scale) / (1 + (x / scale) ** 2)


def _bump_slope(scale, x):
    t = x / scale
    return (1 - 2 * t - t**2) / (1 + t**2) ** 2


def _qr(a, *_):
    q, r = oracle.qr(a)
    return {"q": q, "r": r, "v": q, "c": r}


def _completed(basis):
    return np.hstack([basis, oracle.complement(basis)])


def _qr_full(a, *_):
    q, r = oracle.qr(a)
    return {"q": _completed(q), "r": np.vstack([r, 0 * a]), "basis": oracle.complement(q)}


def _qr_pivoted(a, *_):
    return _qr(a[:, oracle.pivot_order(a)])


def _mirrored(reference, a, *arguments):
    out = reference(adjoint(a), *arguments)
    out = {name: adjoint(x) if x.ndim == 2 else x for name, x in out.items()}
    return {**out, "l": out.get("r"), "vh": out.get("v")}


def _svd(a, tie, *_):
    return dict(zip(("u", "s", "vh"), oracle.svd(a, tie), strict=True))


def _svd_full(a, tie, *_):
    u, s, vh = oracle.svd(a, tie)
    return {"u": _completed(u), "s": s, "vh": adjoint(_completed(adjoint(vh)))}


def _svd_trunc(a, tie, cut, _):
    u, s, vh = oracle.svd(a, tie)
    error, s, u, vt = oracle.truncated(cut, tie, s, u, vh.T)
    return {"u": u, "s": s, "vh": vt.T, "error": error, "values": s}


def _null_trunc(*arguments):
    out = _svd_trunc(*arguments)
    return {**out, "basis": oracle.complement(out["u"])}


def _split(powers, *arguments):
    out = _svd_trunc(*arguments)
    p, q = (np.array([x**power if x else x for x in out["s"]], object) for power in powers)
    return {**out, "left": out["u"] * p, "right": q[:, None] * out["vh"]}


def _polar(left, a, tie, *_):
    u, s, vh = oracle.svd(a, tie)
    side = adjoint(vh) if left else u
    return {"w": u @ vh, "wh": u @ vh, "p": (side * s) @ adjoint(side)}


def _eigen(solver, a, tie, *_):
    return dict(zip("wv", solver(a, tie), strict=True))


def _eigen_trunc(solver, a, tie, cut, _):
    error, w, v = oracle.truncated(cut, tie, *solver(a, tie))
    return {"w": w, "v": v, "p": v, "b": np.diag(w), "error": error, "values": w}


def _gen_eig(a, *arguments):
    return _eig(oracle.inverse(oracle.exact(metric(len(a)))) @ a, *arguments)


def _gen_eigh(a, tie):
    return oracle.gen_eigh(a, oracle.exact(metric(len(a))), tie)


def _principal(fn, a, _tie, _cut, scale):
    return {"f": fn(a + oracle.exact(np.eye(len(a))) * SHIFT * scale)}


def _schur(a, tie, *_):
    return dict(zip("tzw", oracle.schur(a, tie), strict=True))


def _map(fn, a, *_):
    return {"f": fn(a)}


def _function(a, tie, _, scale):
    w, v = oracle.eigh(a, tie)
    return {"f": (v * _bump(scale, w)) @ adjoint(v)}


_SVD = ("u m s vh", "u m", "m s", "m vh", "u m vh", "u m u'", "vh' m s vh", "u m s s u'")
_EIGEN = ("v m w v'", "v m", "m w", "v m v'")
_INFO = ("error", "m values")
_eigh, _eig = partial(_eigen, oracle.eigh), partial(_eigen, oracle.eig)
_eigh_trunc, _eig_trunc = partial(_eigen_trunc, oracle.eigh), partial(_eigen_trunc, oracle.eig)
_Subspace = partial(Function, exact_at_ties=True)
_Null = partial(_Subspace, rebuilds=False, completes=True)
_Map = partial(_Subspace, views=("f",), rebuilds=False)
_HostOnly = partial(Function, on_gpu=False, rebuilds=False)
_lq, _lq_full = partial(_mirrored, _qr), partial(_mirrored, _qr_full)
_QR, _LQ = ("q m r", "q m", "m r", "q m q'"), ("l m q", "m q", "l m", "q' m q")
_LEFT, _RIGHT = ("basis basis'",), ("basis' basis",)

FUNCTIONS = [
    Function(pf.qr_compact, "qr", _qr, _QR),
    Function(pf.qr_full, "qr", _qr_full, (*_QR, "q n q'"), completes=True),
    Function(pf.qr_pivoted, "qr", _qr_pivoted, _QR[1:], rebuilds=False),
    Function(pf.lq_compact, "qr", _lq, _LQ),
    Function(pf.lq_full, "qr", _lq_full, (*_LQ, "q' n q"), completes=True),
    _Null(pf.qr_null, "qr", _qr_full, _LEFT),
    _Null(pf.left_null, "qr", _qr_full, _LEFT),
    _Null(pf.lq_null, "qr", _lq_full, _RIGHT),
    _Null(pf.right_null, "qr", _lq_full, _RIGHT),
    _Null(pf.left_null_trunc, "svd", _null_trunc, _LEFT + _INFO, truncated=True),
    _Null(
        pf.right_null_trunc, "svd", partial(_mirrored, _null_trunc), _RIGHT + _INFO, truncated=True
    ),
    _Subspace(pf.left_orth, "qr", _qr, ("v c", "v v'", "c' c")),
    _Subspace(pf.right_orth, "qr", _lq, ("c vh", "vh' vh", "c c'")),
    Function(pf.svd_compact, "svd", _svd, _SVD),
    Function(
        pf.svd_full,
        "svd",
        _svd_full,
        ("u m s m vh", "u m", "m s", "m vh", "u n u'", "vh' n vh"),
        completes=True,
    ),
    Function(pf.svd_vals, "svd", _svd, ("m s", "m s s"), rebuilds=False),
    Function(pf.svd_trunc, "svd", _svd_trunc, _SVD + _INFO, truncated=True),
    _Subspace(pf.left_polar, "svd", partial(_polar, True), ("w p", "w", "p")),
    _Subspace(pf.right_polar, "svd", partial(_polar, False), ("p wh", "wh", "p")),
    _Subspace(pf.project_isometric, "svd", partial(_polar, True), ("w",), rebuilds=False),
    Function(pf.eigh_full, "eigh", _eigh, _EIGEN),
    Function(pf.eigh_vals, "eigh", _eigh, ("m w", "m w w"), rebuilds=False),
    Function(pf.eigh_trunc, "eigh", _eigh_trunc, _EIGEN + _INFO, truncated=True),
    _Subspace(
        pf.eigh_subspace,
        "eigh",
        _eigh_trunc,
        ("p b p'", "p p'", "p b b p'", *_INFO),
        truncated=True,
    ),
    _Subspace(pf.eigh_function, "eigh", _function, ("f",), rebuilds=False),
    Function(pf.gen_eigh_full, "eigh", partial(_eigen, _gen_eigh), _EIGEN, rebuilds=False),
    Function(
        pf.gen_eigh_vals, "eigh", partial(_eigen, _gen_eigh), ("m w", "m w w"), rebuilds=False
    ),
    _Subspace(
        pf.gen_eigh_subspace,
        "eigh",
        partial(_eigen_trunc, _gen_eigh),
        ("p b p'", "p p'", "p b b p'", *_INFO),
        truncated=True,
        rebuilds=False,
    ),
    Function(pf.eig_full, "eig", _eig, _EIGEN, rebuilds=False),
    Function(pf.eig_vals, "eig", _eig, ("m w", "m w w"), rebuilds=False),
    Function(pf.eig_trunc, "eig", _eig_trunc, _EIGEN + _INFO, truncated=True, rebuilds=False),
    _HostOnly(pf.gen_eig_full, "eig", _gen_eig, _EIGEN),
    _HostOnly(pf.gen_eig_vals, "eig", _gen_eig, ("m w", "m w w")),
    _HostOnly(
        pf.schur_full, "eig", _schur, ("z t z'", "z m", "m w", "z m z'", "m t"), rebuilds=True
    ),
    _HostOnly(pf.schur_vals, "eig", _eig, ("m w", "m w w")),
    _Map(pf.exponential, "none", partial(_map, oracle.exponential)),
    _Map(pf.squareroot, "none", partial(_principal, oracle.squareroot)),
    _Map(pf.logarithm, "none", partial(_principal, oracle.logarithm)),
    _Map(pf.power, "none", partial(_principal, partial(oracle.power, p=EXPONENT))),
    _Map(pf.project_hermitian, "none", partial(_map, lambda a: (a + adjoint(a)) / 2)),
    _Map(pf.project_antihermitian, "none", partial(_map, lambda a: (a - adjoint(a)) / 2)),
    *(
        _Subspace(
            pf.svd_split,
            "svd",
            partial(_split, powers),
            ("left right", "left left'", "right' right", *_INFO),
            truncated=True,
            rebuilds=sum(powers) == 1,
            powers=powers,
        )
        for powers in POWERS
    ),
]
BY_NAME = {function.name: function for function in FUNCTIONS}
every_function = pytest.mark.parametrize(
    "name", [name for name in BY_NAME if "(" not in name] + ["svd_split(0.5,0.5)"]
)


def skip_without_kernel(function, place):
    if place.gpu and not function.on_gpu:
        pytest.skip(f"{function.name} has no GPU kernel")


def call_on(place, name):
    """A call of that function for arrays that are in `place` already."""
    skip_without_kernel(BY_NAME[name], place)
    return BY_NAME[name].at(keep(2))
