"""The next eigenpair past the cut, which shows whether that goes through repeated values.

The forward pass on an operator computes only what it keeps, since products are dear. A derivative
does not exist at such a cut, so it searches the rest of the spectrum for one more pair.
"""

from ..._algorithms.krylov import Krylov
from ..._algorithms.maps import frozen
from ..._backends import Array
from ..._core.matrix import adjoint, inverse_size, masked, noise, norm, per_matrix, reciprocal
from ..._core.spectrum import differences, priority
from ..._core.truncation import leading_end, width
from ..common.base import Factors
from ..common.checks import Check, Findings, Judge, all_of
from ..common.problems import UNCONVERGED_DERIVATIVE, UNCONVERGED_FACTORS
from ..common.truncated import TruncatedRule

_MISSED = UNCONVERGED_FACTORS._replace(
    text="the solver missed an eigenvalue that leads the last kept one by a relative {size}. Keep "
    "more values, so that it searches with a wider block."
)


def _searched(rule: TruncatedRule, at: Factors) -> tuple[Array, Array, Check]:
    backend, a, (_, values, right) = at.backend, frozen(at.a), at.saved.spectrum[:3]
    span, triangle = (right, None) if rule.hermitian else backend.householder_qr(right)
    ritz, converged, _ = Krylov(
        backend,
        a,
        rule.hermitian,
        leading_end(rule.trunc),
        kept=0,
        spare=1,
        residual_tol=at.tol.residual,
        budget=at.tol.budget,
        locked=span,
        locked_values=values,
    ).run()
    vector, doubt = ritz.right, masked(~backend.xp.asarray(converged), ritz.residuals[..., 0])
    if not rule.hermitian:
        # That is a Schur vector z, with A z = μ z + V c. The eigenvector is z + V c/(μ − λ).
        c = backend.solve_triangular(triangle, adjoint(span) @ (a @ vector))
        apart = ~rule.resolution(at).equal(values, ritz.values) & backend.xp.isfinite(c)
        vector = vector + right @ masked(
            apart, c * reciprocal(differences(values, ritz.values), apart)
        )
        vector = vector * per_matrix(inverse_size(norm(vector)))

    def check(judge: Judge) -> Findings:
        yield judge.finding(UNCONVERGED_DERIVATIVE, doubt > 0, doubt)
        found, kept = (priority(x, leading_end(rule.trunc)) for x in (ritz.values, values))
        lead = (found[..., 0] - kept.min(axis=-1)) * inverse_size(rule.resolution(at).top)
        yield judge.finding(_MISSED, lead > 16 * max(at.tol.eps**0.5, at.tol.residual), lead)

    return ritz.values, vector, check


def _far_away(at: Factors) -> tuple[Array, Array, Check]:
    """A stand-in, where nobody is to be warned."""
    spectrum, n = at.saved.spectrum, at.a.shape[-1]
    vector = 0 * spectrum.right[..., :1] + noise(n, 1, at.a, seed=5) / n**0.5
    return 0 * spectrum.values[..., :1] + 4 * spectrum.levels + 1, vector, all_of()


def with_spare(rule: TruncatedRule, at: Factors) -> tuple[Factors, Check]:
    """`at`, with a discarded pair at the end of its spectrum, unless that has one or is whole."""
    cut, xp, n = at.saved, at.backend.xp, at.a.shape[-1]
    count = cut.spectrum.values.shape[-1]
    if not rule.route.by_krylov or count > width(rule.trunc, n) or count == n:
        return at, all_of()
    value, vector, check = _searched(rule, at) if rule.checked else _far_away(at)
    lasts = value, vector, xp.ones_like(value, dtype=bool)
    pairs = zip((cut.spectrum.values, cut.spectrum.right, cut.discarded), lasts, strict=True)
    values, right, discarded = (xp.concatenate(pair, axis=-1) for pair in pairs)
    spectrum = cut.spectrum._replace(values=values, right=right)
    return at._replace(saved=cut._replace(spectrum=spectrum, discarded=discarded)), check
