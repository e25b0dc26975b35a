"""The table of factorizations. A function that is listed here meets every general test."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

import pyfactor as pf
from tests import oracle
from tests.helpers import adjoint, inner

POWERS = list(itertools.product((0, 0.5, -0.5, 1, -1), repeat=2))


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
    "svd", "qr", "eigh" or "eig". `exact_at_ties` marks the subspace forms.
    """

    f: Callable
    spectrum: str
    reference: Callable
    views: tuple[str, ...]
    exact_at_ties: bool = False
    truncated: bool = False
    rebuilds: bool = True
    powers: tuple | None = None

    @property
    def name(self):
        return self.f.__name__ + ("({},{})".format(*self.powers) if self.powers else "")

    @property
    def square(self):
        return self.spectrum in ("eigh", "eig")

    def at(self, cut=None, scale=1.0, **options):
        return Call(self, cut, scale, options)


class Call(NamedTuple):
    """A function with all its arguments but the matrix, which is about as large as `scale`."""

    function: Function
    cut: Cut | None
    scale: float
    options: dict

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
        return [partial(_bump, self.scale)] if self.function.f is pf.eigh_function else []

    def __call__(self, a):
        return self.function.f(a, *self._arguments(), **self._keywords())

    def pullback(self, a):
        return pf.pullback(self.function.f, a, *self._arguments(), **self._keywords())

    def pushforward(self, a, da):
        return pf.pushforward(self.function.f, a, da, *self._arguments(), **self._keywords())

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

    def true_curvature(self, view, a, da, db):
        return oracle.second_derivative(lambda x: view(self.reference(a.dtype)(x)), a, da, db)


def _bump(scale, x):
    """Rational, so that every library can evaluate it."""
    return (x + scale) / (1 + (x / scale) ** 2)


def _bump_slope(scale, x):
    t = x / scale
    return (1 - 2 * t - t**2) / (1 + t**2) ** 2


def _qr(a, *_):
    q, r = oracle.qr(a)
    return {"q": q, "r": r, "v": q, "c": r}


def _right_orth(a, *_):
    q, r = oracle.qr(adjoint(a))
    return {"c": adjoint(r), "vh": adjoint(q)}


def _svd(a, tie, *_):
    return dict(zip(("u", "s", "vh"), oracle.svd(a, tie), strict=True))


def _svd_trunc(a, tie, cut, _):
    u, s, vh = oracle.svd(a, tie)
    error, s, u, vt = oracle.truncated(cut, tie, s, u, vh.T)
    return {"u": u, "s": s, "vh": vt.T, "error": error, "values": s}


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


def _function(a, tie, _, scale):
    w, v = oracle.eigh(a, tie)
    return {"f": (v * _bump(scale, w)) @ adjoint(v)}


_SVD = ("u m s vh", "u m", "m s", "m vh", "u m vh", "u m u'", "vh' m s vh", "u m s s u'")
_EIGEN = ("v m w v'", "v m", "m w", "v m v'")
_INFO = ("error", "m values")
_eigh, _eig = partial(_eigen, oracle.eigh), partial(_eigen, oracle.eig)
_eigh_trunc, _eig_trunc = partial(_eigen_trunc, oracle.eigh), partial(_eigen_trunc, oracle.eig)
_Subspace = partial(Function, exact_at_ties=True)

FUNCTIONS = [
    Function(pf.qr_compact, "qr", _qr, ("q m r", "q m", "m r", "q m q'")),
    _Subspace(pf.left_orth, "qr", _qr, ("v c", "v v'", "c' c")),
    _Subspace(pf.right_orth, "qr", _right_orth, ("c vh", "vh' vh", "c c'")),
    Function(pf.svd_compact, "svd", _svd, _SVD),
    Function(pf.svd_vals, "svd", _svd, ("m s", "m s s"), rebuilds=False),
    Function(pf.svd_trunc, "svd", _svd_trunc, _SVD + _INFO, truncated=True),
    _Subspace(pf.left_polar, "svd", partial(_polar, True), ("w p", "w", "p")),
    _Subspace(pf.right_polar, "svd", partial(_polar, False), ("p wh", "wh", "p")),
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
    Function(pf.eig_full, "eig", _eig, _EIGEN, rebuilds=False),
    Function(pf.eig_vals, "eig", _eig, ("m w", "m w w"), rebuilds=False),
    Function(pf.eig_trunc, "eig", _eig_trunc, _EIGEN + _INFO, truncated=True, rebuilds=False),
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
