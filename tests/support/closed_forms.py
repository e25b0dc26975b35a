"""Views and their tangents in closed form, for matrices that are too large for mpmath.

Nothing here comes from the package. All is computed in double precision from the very matrix that
the package was given, and `test_closed_forms.py` compares it with `oracle.py`.

Most views are a function of the spectrum between two sets of vectors, such as `U f(S) Vᴴ`. Their
tangent is the entrywise product of `UᴴdA V` with divided differences of `f`, which have no
cancellation at a near-tie, and a limit at a tie.
"""

from typing import NamedTuple

import numpy as np

import pyfactor as pf
from tests.support.helpers import adjoint


class Truth(NamedTuple):
    """A view and its tangent. `gain` is the norm of the tangent for a typical Gaussian `da`."""

    value: np.ndarray
    tangent: np.ndarray
    gain: float


class Spectrum(NamedTuple):
    """`a = left · diag(values) · rightᴴ`. For a Hermitian matrix the two sides are the same."""

    left: np.ndarray
    values: np.ndarray
    right: np.ndarray
    singular: bool

    def reordered(self, order):
        return Spectrum(
            self.left[:, order], self.values[order], self.right[:, order], self.singular
        )


class Sandwich(NamedTuple):
    """The view `X Sᵖ Yᴴ`, where `sides` names `X` and `Y`: "uv", "uu" or "vv"."""

    sides: str
    power: float


def double(x):
    return x.astype(np.result_type(x, np.float64))


def spectrum_of(a, singular):
    """Singular values descend, and eigenvalues ascend."""
    if singular:
        u, s, vh = np.linalg.svd(a, full_matrices=False)
        return Spectrum(u, s, adjoint(vh), True)
    w, v = np.linalg.eigh((a + adjoint(a)) / 2)
    return Spectrum(v, w, v, False)


def sandwich_of(function, view):
    """What a view is in terms of the spectrum, or `None` if it is no such product."""
    if function.spectrum == "eigh":
        if view.names[0] == view.names[-1] in ("v", "p"):
            return Sandwich("vv", sum(name in ("w", "b") for name in view.names))
        return None
    p, q = function.powers or (0, 0)
    fields = {"u": ("u", 0), "vh": ("v", 0), "s": ("", 1), "m": ("", 0)}
    fields |= {"left": ("u", p), "right": ("v", q), "w": ("uv", 0), "wh": ("uv", 0)}
    fields["p"] = ("vv" if function.f is pf.left_polar else "uu", 1)
    fields["basis"] = ("u" if function.f is pf.left_null_trunc else "v", 0)
    if not set(view.names) <= set(fields):
        return None
    sides = "".join(fields[name][0] for name in view.names)
    power = sum(fields[name][1] for name in view.names)
    return Sandwich(sides[0] + sides[-1], power) if len(sides) > 1 else None


def _over(x, y):
    """`x / y`, and 0 where no derivative exists."""
    return np.where(y == 0, 0, x / np.where(y == 0, 1, y))


def _power(x, p):
    return x**p if p >= 0 else _over(1.0, x**-p)


def _divided_differences(x, chosen, p):
    """`f`, and `(fᵢ − fⱼ)/(xᵢ − xⱼ)`, where `f` is `xᵖ` on the `chosen` values and 0 elsewhere."""
    f, gaps = chosen * _power(x, p), x[:, None] - x
    ratios = _over(f[:, None] - f, gaps)
    # With xᵢ = (1 + r) xⱼ the quotient is xⱼᵖ⁻¹ ((1 + r)ᵖ − 1)/r, which tends to p xⱼᵖ⁻¹.
    i, j = np.nonzero(chosen[:, None] & chosen & (abs(gaps) <= abs(x) / 2))
    r = _over(gaps[i, j], x[j])
    ratios[i, j] = _power(x[j], p - 1) * np.where(r == 0, p, _over(np.expm1(p * np.log1p(r)), r))
    return f, ratios


def _hermitian(spectrum, f, ratios, da):
    v = spectrum.right
    inside = adjoint(v) @ ((da + adjoint(da)) / 2) @ v
    return Truth((v * f) @ adjoint(v), v @ (ratios * inside) @ adjoint(v), np.linalg.norm(ratios))


def sandwich(spectrum, form, chosen, da):
    """`X f(S) Yᴴ`, summed over the `chosen` values.

    The matrix `[[0, A], [Aᴴ, 0]]` is Hermitian, with values `±s` and vectors `(u, ±v)/√2`. Its
    function has `U f Vᴴ` off the diagonal if `f` is continued as odd, and `U f Uᴴ` and `V f Vᴴ` on
    it if as even. So the Hermitian part of `UᴴdA V` meets the divided differences between `sᵢ` and
    `sⱼ`, the anti-Hermitian part those between `sᵢ` and `−sⱼ`, and the rest of `dA` those with 0.
    """
    u, s, v, singular = spectrum
    f, ratios = _divided_differences(s, chosen, form.power)
    if not singular:
        return _hermitian(spectrum, f, ratios, da)
    if form.sides == "vv":
        u, v, da = v, u, adjoint(da)
    inside, to_zero = adjoint(u) @ da @ v, _over(f, s)
    even, odd = (inside + adjoint(inside)) / 2, (inside - adjoint(inside)) / 2
    beyond_u = (da @ v - u @ inside) * to_zero * (len(u) > len(s))
    if form.sides == "uv":
        mirrored = _over(f[:, None] + f, s[:, None] + s)
        beyond_v = (adjoint(da) @ u - v @ adjoint(inside)) * to_zero * (len(v) > len(s))
        rest, other, extra = u @ adjoint(beyond_v), v, len(u) + len(v) - 2 * len(s)
    else:
        mirrored = _over(f - f[:, None], s[:, None] + s)
        rest, other, extra = u @ adjoint(beyond_u), u, 2 * (len(u) - len(s))
    tangent = (u @ (ratios * even + mirrored * odd) + beyond_u) @ adjoint(other) + rest
    gain = np.sqrt((ratios**2 + mirrored**2).sum() / 2 + extra * (to_zero**2).sum())
    return Truth((u * f) @ adjoint(other), tangent, gain)


def bump(spectrum, scale, da):
    """`(x + scale)/(1 + (x/scale)²)` of a Hermitian matrix, whose quotient divides out exactly."""
    t = spectrum.values / scale
    ratios = (1 - t[:, None] - t - t[:, None] * t) / np.outer(1 + t**2, 1 + t**2)
    return _hermitian(spectrum, scale * (t + 1) / (1 + t**2), ratios, da)


def _slopes(spectrum, da):
    return (spectrum.left.conj() * (da @ spectrum.right)).sum(axis=0).real


def values(spectrum, chosen, power, width, da):
    """The first `width` of the `chosen` values to a `power`, on a diagonal."""
    x = spectrum.values
    slopes = chosen * power * x ** (power - 1)
    value, tangent = chosen * x**power, slopes * _slopes(spectrum, da)
    return Truth(np.diag(value[:width]), np.diag(tangent[:width]), np.linalg.norm(slopes))


def error(spectrum, kept, da):
    lost = spectrum.values * ~kept
    size = np.linalg.norm(lost)
    return Truth(np.full((1, 1), size), _over(lost @ _slopes(spectrum, da), size)[None, None], 1.0)


def spectral(function, view, spectrum, kept, scale, da):
    """Any view of an SVD or of a Hermitian problem that does not show the phase of a vector."""
    chosen = chosen_by(view, kept)
    if function.f is pf.eigh_function:
        return bump(spectrum, scale, da)
    if view.text == "error":
        return error(spectrum, kept, da)
    if (form := sandwich_of(function, view)) is None:
        return values(spectrum, chosen, len(view.names) - 1, len(view.mask), da)
    value, tangent, gain = sandwich(spectrum, form, chosen, da)
    if "basis" in view.names:
        return Truth(np.eye(len(value)) - value, -tangent, gain)
    return Truth(value, tangent, gain)


def chosen_by(view, kept):
    """Which values a view uses."""
    if "m" not in view.names:
        return kept
    return kept & np.pad(np.array(view.mask, bool), (0, len(kept) - len(view.mask)))


def is_mirrored(function):
    return function.name.startswith(("lq", "right"))


def triangular(function, view, a, da):
    """Any view of the QR family.

    On the leading square block, `QᴴdA R⁻¹ = QᴴdQ + dR R⁻¹` is an anti-Hermitian matrix plus an
    upper triangular one with a real diagonal, and that sum splits in one way only.
    """
    if is_mirrored(function):
        a, da = adjoint(a), adjoint(da)
    q, r = np.linalg.qr(a)
    k, phases = len(r), np.exp(1j * np.angle(r.diagonal()))
    phases = phases if np.iscomplexobj(a) else phases.real
    q, r = q * phases, phases.conj()[:, None] * r
    if function.exact_at_ties and k == len(a):
        dq = 0 * q  # A square isometry spans everything, and these views see only its span.
    else:
        moved = da[:, :k] @ np.linalg.pinv(r[:, :k], 0)
        inside = adjoint(q) @ moved
        lower = np.tril(inside, -1) + np.diag(inside.diagonal() - inside.diagonal().real) / 2
        dq = q @ (lower - adjoint(lower) - inside) + moved
    dr = adjoint(q) @ da + adjoint(dq) @ a
    # The projector onto the complement stands in for a null basis.
    rest = (np.eye(len(a)) - q @ adjoint(q)) * (k < len(a))
    drest = (-dq @ adjoint(q) - q @ adjoint(dq)) * (k < len(a))

    def fields(q, r, basis):
        if is_mirrored(function):
            q, r, basis = adjoint(q), adjoint(r), adjoint(basis)
        return {"q": q, "v": q, "vh": q, "r": r, "l": r, "c": r, "basis": basis}

    out = fields(q, r, rest)
    tangent = view.tangent(out, fields(dq, dr, drest))
    return Truth(view(out), tangent, np.linalg.norm(tangent))


def views_of(function):
    """The views of a function that have a closed form here."""
    if function.pencil:
        return ()
    if function.spectrum not in ("svd", "eigh", "qr") or function.f is pf.qr_pivoted:
        return ()
    texts = [text for text in function.views if " n " not in text]
    if function.f in (pf.qr_full, pf.lq_full):
        return tuple(text for text in texts if " m " in text)
    if function.spectrum == "qr":
        return tuple(texts)
    return tuple(text for text in texts if text not in ("u m", "m vh", "v m"))
