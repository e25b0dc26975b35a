"""The promise on drawn problems: a derivative is right or it warns, and it warns only with cause.

These are small enough for mpmath, so they cover every function and every view, and matrices that
are not normal. `test_every_route.py` draws large ones, and says how to make a long run.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st
from hypothesis.errors import UnsatisfiedAssumption

import pyfactor as pf
from tests.support import oracle
from tests.support.campaign import Campaign, require, require_within
from tests.support.drawing import algorithms, clear_of_noise
from tests.support.functions import BY_NAME, FUNCTIONS, Cut, metric, whitening
from tests.support.helpers import adjoint, gaussian, inner, isometry, recorded
from tests.support.views import View, field

# By bits: relative gaps on either side of the default degeneracy_tol, and the like.
TIED = {64: (0, 0, 0, 1e-15, 1e-13, 1e-11, 1e-9), 32: (0, 0, 0, 3e-7, 2e-6)}
NEAR = {64: (1e-7, 1e-5, 1e-3), 32: (1e-4, 2.5e-4, 1e-3, 1e-2)}
DROPS = {64: (1e-2, 1e-4), 32: (1e-1,)}
SCALES = {64: (1, 1, 1e-3, 1e7, 1e-90, 1e90), 32: (1, 1, 1e-3, 1e3, 1e-11, 1e11)}
ZERO = {64: 1e-13, 32: 2e-5}
EQUAL = {64: 2e-8, 32: 2e-5}
GAUGE = {64: 1e-8, 32: 1e-4}

# svd_split has the most branches.
JUDGED = (*dict.fromkeys(function.f for function in FUNCTIONS), *[pf.svd_split] * 3)
TRIANGULAR = (pf.qr_compact, pf.qr_full, pf.qr_pivoted, pf.lq_compact, pf.lq_full)
SHOWS_VECTORS = ("u m", "m vh", "v m", "z m", "m t")


@dataclass(frozen=True)
class Problem:
    name: str
    dtype: str
    shape: tuple
    values: tuple  # Descending in magnitude, from ±1.
    scale: float
    basis: str
    k: int
    drop_zeros: bool
    ascending: bool
    view: str
    mask: tuple
    uniform: bool  # Whether a loss of the values alone weighs them equally.
    sparse: bool  # Whether the loss reads one entry, which leaves exact zeros in the cotangents.
    fixgauge: bool
    alg: str
    loss: float  # Its size.
    seed: int


@st.composite
def spectra(draw, size, bits, signed):
    values = [draw(st.sampled_from([1.0, -1.0])) if signed else 1.0]
    for _ in range(size - 1):
        step = draw(st.sampled_from(["apart", "tied", "apart", "tied", "near", "drop", "zero"]))
        if step in ("tied", "near"):
            ratio = 1 - draw(st.sampled_from((TIED if step == "tied" else NEAR)[bits]))
        elif step == "drop" and abs(values[-1]) > 0.2:
            ratio = draw(st.sampled_from(DROPS[bits]))
        else:
            ratio = 0 if step == "zero" else 0.6
        flip = signed and draw(st.sampled_from([False, False, False, True]))
        values.append(values[-1] * ratio * (-1 if flip else 1))
    return tuple(values)


@st.composite
def problems(draw):
    f = draw(st.sampled_from(JUDGED))
    function = draw(st.sampled_from([x for x in FUNCTIONS if x.f is f]))
    dtype = draw(st.sampled_from(["float64", "complex128", "float32", "complex64"]))
    bits, size = np.finfo(dtype).bits, draw(st.sampled_from([3, 2, 4, 3, 1]))
    extra = (0, 0) if function.square else draw(st.sampled_from([(0, 0), (1, 0), (0, 1), (2, 0)]))
    k = draw(st.integers(1, size)) if function.truncated else size
    strategy = function.truncated and draw(st.sampled_from(["rank", "padded", "smallest"]))
    scale = draw(st.sampled_from((1, 4, 1e-3) if f is pf.exponential else SCALES[bits]))
    # With an extreme matrix too, the cotangents would leave the range of single precision.
    losses = (1, 1e-4, 1e-8, 1e-12, 1e6, 1e12) if bits == 64 or 1e-4 < scale < 1e4 else (1,)
    return Problem(
        name=function.name,
        dtype=dtype,
        shape=(size + extra[0], size + extra[1]),
        values=draw(spectra(size, bits, function.square)),
        scale=scale,
        basis=draw(
            st.sampled_from(
                ["rotated", "permuted", "skewed", "jordan"][
                    : 2 + 2 * (function.spectrum in ("eig", "none"))
                ]
            )
        ),
        k=k,
        drop_zeros=strategy == "padded",
        ascending=strategy == "smallest",
        view=draw(st.sampled_from(function.views)),
        mask=draw(st.sampled_from([(1,) * k, *list(itertools.product((1, 0), repeat=k))[:-1]])),
        uniform=draw(st.booleans()),
        sparse=draw(st.sampled_from([False, False, True])),
        fixgauge=draw(st.sampled_from([True, True, False])),
        alg=draw(st.sampled_from([x for x in algorithms(function) if "partial" not in x])),
        loss=draw(st.sampled_from(losses)),
        seed=draw(st.integers(0, 2**16)),
    )


MINOR = {32: 1e-3, 64: 2e-11}


class Trial:
    """A problem's arrays, and what the promise says of it, from its spectrum alone."""

    def __init__(self, problem):
        self.problem, self.function = problem, BY_NAME[problem.name]
        self.rng, self.bits = np.random.default_rng(problem.seed), np.finfo(problem.dtype).bits
        self.eps, self.view = float(np.finfo(problem.dtype).eps), View(problem.view, problem.mask)
        self.values = self._in_order(np.array(problem.values))
        self.zero = self.values == 0
        rank = min(problem.k, int((~self.zero).sum())) if problem.drop_zeros else problem.k
        trunc = problem.k & pf.trunctol(rtol=ZERO[self.bits]) if problem.drop_zeros else problem.k
        trunc = pf.truncrank(problem.k, "smallest_magnitude") if problem.ascending else trunc
        self.kept = np.arange(len(self.values)) < rank
        self.used = self.kept.copy()
        if "m" in self.view.names and problem.view != "m t":  # A row of t involves every vector.
            self.used[: problem.k] &= np.array(problem.mask, bool)
        self.gaps = abs(self.values[:, None] - self.values)
        larger = np.maximum(abs(self.values[:, None]), abs(self.values))
        others = ~np.eye(len(self.values), dtype=bool)
        self.tied = others & (self.gaps <= EQUAL[self.bits] * larger + self.eps * 100)
        self.across = self.kept[:, None] & ~self.kept
        self.apart = others & ~self.tied
        self.shows_vectors = problem.view in SHOWS_VECTORS
        fixgauge = problem.fixgauge or self.shows_vectors
        cut = Cut(trunc, rank, problem.k, problem.ascending)
        self.call = self.function.at(cut, problem.scale, fixgauge=fixgauge, alg=problem.alg)
        self.a, self.da = ((x * problem.scale).astype(problem.dtype) for x in self._matrices())

    def _in_order(self, values):
        if self.function.spectrum == "eigh" and not self.function.truncated:
            return np.sort(values)
        ordered = oracle.by_magnitude(
            self.eps**0.5, oracle.exact(values), ascending=self.problem.ascending
        )
        return oracle.rounded(ordered[0])

    def _matrices(self):
        problem, size = self.problem, len(self.values)

        def basis(rows):
            if problem.basis == "permuted":
                return np.eye(rows)[:, self.rng.permutation(rows)[:size]]
            return isometry(self.rng, rows, size, problem.dtype)

        u, core = basis(problem.shape[0]), np.diag(self.values)
        vh = adjoint(u if self.function.square else basis(problem.shape[1]))
        if problem.basis in ("skewed", "jordan"):
            u = u @ (np.eye(size) + np.triu(self.rng.uniform(-0.5, 0.5, (size, size)), 1))
            vh = np.linalg.inv(u)
        if problem.basis == "jordan":
            core += np.diag(0.5 * (np.diff(self.values) == 0), 1)
        self.defective = np.triu(core, 1).any()
        da = gaussian(self.rng, problem.shape, problem.dtype)
        self.cuts_zeros = (self.tied & self.across)[self.zero].any() and problem.basis != "jordan"
        if self.cuts_zeros and self.function.spectrum != "eig":
            # A cut through zeros: the promise covers the directions that keep the rank.
            left, right = (
                np.eye(len(x)) - x @ adjoint(x)
                for x in (u[:, ~self.zero], adjoint(vh)[:, ~self.zero])
            )
            da = da - left @ da @ right
        if self.function.pencil and self.function.spectrum == "eigh":
            return whitening(size) @ u @ core @ vh @ whitening(size).T, whitening(
                size
            ) @ da @ whitening(size).T
        return (metric(size) @ u if self.function.pencil else u) @ core @ vh, da

    @property
    def singles_out(self):
        return not self.function.exact_at_ties or "values" in self.view.names

    def condition(self, out):
        """By how much the problem itself may amplify rounding."""
        spectrum = self.function.spectrum
        # Rounding blurs the edge of a tie, and a gap on that edge may be divided by.
        edge = self.gaps > EQUAL[self.bits] * abs(self.values) + 8 * self.eps
        pairs = (self.apart | (self.tied & edge)) & (
            self.across | self.singles_out & (spectrum != "qr")
        )
        divisors = [1.0, *self.gaps[pairs]]
        if spectrum in ("svd", "qr"):
            divisors += [*self.values[self.kept & ~self.zero]]
        # The kept values are known to eps times the largest of all, which may be discarded.
        divisors.append(abs(self.values[self.kept]).max(initial=0) or 1)
        if "error" in self.view.names:
            divisors.append(np.linalg.norm(self.values[~self.kept]))
        if self.function.f in TRIANGULAR:
            divisors += [*self._pivots(out)[self._pivots(out) > ZERO[self.bits]]]
        return min(divisors) ** -(1 + 2 * self.defective)

    def _pivots(self, out):
        return abs((out.r if "r" in out._fields else out.l).diagonal()) / self.problem.scale

    def must_be_silent(self, out, reverse):
        """Reverse mode sees which columns the loss uses; forward mode, only those returned."""
        reached = self.used if reverse else self.kept
        if self.function.spectrum == "none":
            return True
        if self.function.f in TRIANGULAR:
            return (np.minimum.accumulate(self._pivots(out))[reached] > self.eps**0.2).all()
        if self.function.spectrum == "qr":
            left = self.function.name.startswith(("left", "qr"))
            rows, columns = self.a.shape[:: 1 if left else -1]
            return rows <= columns or not self.zero.any()
        singular = self.function.spectrum == "svd"
        if singular and self.zero[reached if self.singles_out else self.kept].any():
            return False
        if self.defective and (self.gaps[self.apart] < 0.1).any():
            return False  # The values near a Jordan block are as ill-conditioned as its own.
        if "error" in self.view.names and reverse:
            return not ((self.tied & self.across).any() or self.defective)
        if not self.singles_out or (reverse and "n" in self.view.names):
            return not (self.tied & self.across).any()
        if reverse and (self.gaps[self.apart & reached] < self.eps / GAUGE[self.bits] / 20).any():
            return False  # Rounding over such a gap may exceed 100 times the default gauge_tol.
        return not self.tied[reached].any()

    def assume_the_gauge_is_stable(self, out, tolerance):
        vectors = next(field(out, name) for name in "uvz" if name in out._fields)
        vectors = vectors[:, : self.problem.k][:, self.used[: self.problem.k]]
        top = np.sort(abs(vectors), axis=0)[-2:]
        assume(len(top) < 2 or (top[1] - top[0] > tolerance + 2 * self.eps**0.5).all())

    def assume_the_pivots_are_stable(self, out):
        reached = len(out.perm) if "r" in self.view.names else self.used.nonzero()[0].max() + 1
        for step in oracle.STEP, -oracle.STEP:
            order = oracle.pivot_order(oracle.exact(self.a) + oracle.exact(self.da) * step)
            assume(order[:reached] == out.perm[:reached].tolist())


def judge(problem):
    trial = Trial(problem)
    call, view, a, da = trial.call, trial.view, trial.a, trial.da
    # The error has derivative 0 at 0 by convention.
    assume(problem.view != "error" or not trial.zero[~trial.kept].all())
    # The right vector of a single zero has a sign of its own, which the promise leaves out.
    assume(problem.view != "m vh" or trial.zero.sum() != 1 or not trial.used[trial.zero].any())
    out = call(a)
    # Rounding lifts the zeros of a Jordan block over any threshold.
    assume(not (trial.defective and problem.drop_zeros and trial.zero.any()))
    # It also decides whether a value near such a block, or its negative, comes before or after it.
    assume(not (trial.defective and trial.gaps[trial.tied].any()))
    opposite = abs(trial.values[:, None] + trial.values) < 0.1 * trial.gaps
    assume(not (trial.defective and opposite.any()))
    # Squares of such zeros, if they come out exact, send a cotangent of 0, which shows nothing.
    if trial.defective and trial.zero.sum() > 1 and problem.view == "m w w":
        sizes = abs(field(out, "w"))[trial.zero] / problem.scale
        assume(sizes.min() > 1e4 * trial.eps)
    tolerance = 200 * trial.eps * trial.condition(out)
    if trial.singles_out and trial.tied.any():
        tolerance += 10 * GAUGE[trial.bits]
    assume(tolerance < 0.1)
    if trial.shows_vectors:
        trial.assume_the_gauge_is_stable(out, tolerance)
    if trial.function.f is pf.qr_pivoted:
        trial.assume_the_pivots_are_stable(out)

    # What the view would be worth with no column masked, which also sets the loss to about 1.
    whole = View(problem.view, (1,) * problem.k)(out)
    assume(whole.any() or not trial.function.completes)
    only_zeros = trial.zero[trial.kept].all() and problem.view != "error"
    unit = float(abs(whole).max()) or problem.scale
    if only_zeros:
        full_rank = (np.eye(*a.shape) * problem.scale).astype(a.dtype)
        unit = float(abs(View(problem.view, (1,) * problem.k)(call(full_rank))).max())
    weight = gaussian(trial.rng, whole.shape, whole.dtype)
    # Where there is no derivative, one entry can be stationary, and no cotangent shows the trouble.
    if problem.sparse and trial.must_be_silent(out, reverse=True):
        weight = weight * (abs(weight) == abs(weight).max())
    if problem.uniform and all(field(out, name).ndim == 1 for name in view.names if name != "m"):
        weight = np.eye(len(whole))
    with np.errstate(over="ignore"):  # Where no derivative exists.
        truth = call.true_tangent(view, a, da) / unit
    allowed = tolerance * (abs(truth).max() + 1)

    def forward():
        return abs(call.tangent(view, a, da) / unit - truth).max()

    def reverse(loss=problem.loss):
        loss = clear_of_noise(loss, weight.astype(whole.dtype), problem.scale)
        gradient = call.gradient(view, a, (weight * (loss / unit)).astype(whole.dtype))
        slope = inner(gradient, da) / loss
        return abs(slope - inner(weight, truth)) / np.linalg.norm(weight)

    def is_minor():
        """In a small loss, the manual lets a suspect part of under 3% pass for rounding."""
        with pf.diagnostics() as found:
            reverse(loss=1e3)
        small = problem.loss * np.linalg.norm(weight) < MINOR[trial.bits] / 0.03
        return small and bool(found) and all(entry.worst < 0.03 for entry in found)

    # Forward mode cannot tell whether the error is used, and is silent for the simple pairs' sake.
    for mode in (reverse,) if trial.defective and problem.view == "error" else (reverse, forward):
        with recorded() as warned:
            error = mode()
        require(np.isfinite(error), f"{mode.__name__} mode is not finite")
        if warned:
            silent = trial.must_be_silent(out, mode is reverse)
            require(not silent, f"false alarm in {mode.__name__} mode", warned[0].message)
            if trial.cuts_zeros:
                return  # The view is not determined, which a tangent that splits nothing hides.
        elif not (mode is reverse and error > allowed and is_minor()):
            require_within(error, allowed, f"{mode.__name__} mode is silently wrong")


def test_a_derivative_is_exact_or_loud_and_loud_only_with_cause(request):
    campaign = Campaign(request.config, 0.18)

    # The problems are small already, and shrinking one would stop a long run for minutes.
    @seed(campaign.seed)
    @settings(
        max_examples=campaign.cases,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(problems())
    def holds(problem):
        with campaign.case(
            BY_NAME[problem.name].f.__name__, f"judge({problem})", UnsatisfiedAssumption
        ):
            judge(problem)

    holds()
    campaign.conclude()
