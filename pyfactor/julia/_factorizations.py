"""`backend="julia"`: the rules that stand in for the native ones."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._backends import Array, Backend, complex_dtype
from .._core import truncation
from .._core.options import resolve, tolerances
from .._core.truncation import Truncation, leading_end, width
from .._core.warnings import Finding
from .._rules.common import problems
from .._rules.common.base import Arrays, Derivative, Point, Rule
from .._rules.common.truncated import TruncatedRule, without_solver
from .._rules.eig.truncated import TruncatedEigRule
from .._rules.eig.vectors import EigRule
from .._rules.eigh.subspace import EighSubspaceRule
from .._rules.eigh.vectors import EighRule, TruncatedEighRule
from .._rules.qr.triangular import QrRule
from .._rules.svd.split import AbsorbedSplitRule, SvdSplitRule
from .._rules.svd.vectors import SvdRule, TruncatedSvdRule
from ._call import Call, require_host, specs_of
from ._reverse import JuliaRule
from ._wire import Spec, encode

R = TypeVar("R", bound=Rule)

# The rules that the Julia package has too, each with its name there.
_KINDS: dict[type[Rule], str] = {
    QrRule: "qr",
    **dict.fromkeys((SvdRule, TruncatedSvdRule, SvdSplitRule, AbsorbedSplitRule), "svd"),
    **dict.fromkeys((EighRule, TruncatedEighRule, EighSubspaceRule), "eigh"),
    **dict.fromkeys((EigRule, TruncatedEigRule), "eig"),
}
FUNCTIONS = (  # Those that they serve, for messages.
    *("qr_compact", "svd_compact", "svd_vals", "svd_trunc", "svd_split"),
    *("eigh_full", "eigh_vals", "eigh_trunc", "eigh_subspace", "eig_full", "eig_vals", "eig_trunc"),
)
_DRIVERS = {"qr": ("householder",), "svd": ("gesdd", "gesvd"), "eigh": ("syevd",), "eig": ("geev",)}
# What the Julia package can find. It knows each by its `kind`.
_PROBLEMS = (
    problems.PHASE,
    problems.CLUSTER_BASIS,
    problems.CLUSTER_VALUES,
    problems.NEAR_TIES,
    problems.CUT,
    problems.NULL_VECTORS,
    problems.NULL_VALUES,
    problems.NULL_POWER,
    problems.BOND_BASIS,
    problems.DEPENDENT_COLUMNS,
    problems.ROUNDING,
    problems.DEFECTIVE,
    problems.ILL_CONDITIONED,
)


class _Cut(NamedTuple):
    """What the pullback of a truncated form needs."""

    index: Array  # Each column's place in the spectrum, from 1, and 0 for padding.
    whole: Arrays  # The factors before the cut.


def _encoded_truncation(name: str, trunc: Truncation) -> tuple[Any, ...]:
    match trunc:
        case truncation._All():
            return ("all",)
        case truncation._Rank(k, which, multiplet_tol):
            return "rank", min(k, 2**62), which, multiplet_tol
        case truncation._Threshold(atol, rtol):
            return "tol", atol, rtol
        case truncation._Error(atol, rtol, p):
            return "error", atol, rtol, p
        case truncation._Pair(first, second):
            parts = (_encoded_truncation(name, part) for part in (first, second))
            return "and" if isinstance(trunc, truncation._Both) else "or", *parts
    raise ValueError(
        f"{name}: backend='julia' cannot run the Python function of a truncfilter; use truncrank, "
        "trunctol or truncerror, or the native backend"
    )


def _factor_specs(kind: str, a: Array, k: int) -> list[Spec]:
    (m, n), dtype, real = a.shape[-2:], a.dtype, np.finfo(a.dtype).dtype
    if kind == "qr":
        return [Spec((m, k), dtype), Spec((k, n), dtype)]
    if kind == "svd":
        return [Spec((m, k), dtype), Spec((k,), real), Spec((k, n), dtype)]
    if kind == "eig":
        real = dtype = complex_dtype(dtype)
    return [Spec((k,), real), Spec((n, k), dtype)]


def _encoded_kind(native: Rule) -> Any:
    """A form with a kept block also names the end that it keeps: zeros are padding only at one."""
    kind = _KINDS[type(native)]
    if isinstance(native, SvdSplitRule):
        return kind, leading_end(native.trunc), *native.powers
    return (kind, leading_end(native.trunc)) if isinstance(native, EighSubspaceRule) else kind


def _kept_specs(native: Rule, a: Array, k: int) -> list[Spec]:
    m, n = a.shape[-2:]
    if isinstance(native, SvdSplitRule):
        return [Spec(shape, a.dtype) for shape in [(m, k), (k, n), (k, k)]]
    if isinstance(native, EighSubspaceRule):
        return [Spec(shape, a.dtype) for shape in [(n, k), (k, k)]]
    return _factor_specs(_KINDS[type(native)], a, k)


@dataclass(frozen=True)
class FactorizationRule(JuliaRule):
    """Has the outputs of the `native` rule. In the `form` "values", it has only those.

    Julia factors the whole matrix, so like `alg="full"` it has no use for a guess.
    """

    native: Any
    form: str  # Or "whole", or "truncated".

    @property
    def outputs(self) -> tuple[str, ...]:
        if self.form == "values":
            return (self.native.values_output,)
        names = self.native.outputs
        if self.form == "truncated":  # Those after the error serve only native derivatives.
            names = names[: names.index("error") + 1]
        return tuple(name for name in names if not name.startswith("all_"))

    def _request(self, operation: str, last: Any, inputs: Arrays, outputs: Any) -> Call:
        o = self.options
        alg = "auto" if o.alg == "full" else o.alg
        options = alg, o.fixgauge, o.gauge_tol, o.degeneracy_tol, o.rank_tol, o.broadening
        encoded = encode((operation, (_encoded_kind(self.native), self.form, options, last)))
        return Call(self.name, encoded, specs_of(inputs, inputs[0].ndim - 2), tuple(outputs))

    def forward(self, backend: Backend, *inputs: Array) -> tuple[Arrays, _Cut | None]:
        a, kind, size = inputs[0], _KINDS[type(self.native)], min(inputs[0].shape[-2:])
        if backend.can_raise and not backend.xp.isfinite(a).all():
            raise ValueError(f"{self.name}: the matrix of shape {a.shape} holds NaN or infinity")
        whole = _factor_specs(kind, a, size)
        if self.form != "truncated":
            specs = map(dict(zip(self.native.outputs, whole, strict=True)).get, self.outputs)
            return self._request("factor", None, (a,), specs)(a), None
        k, trunc = width(self.native.trunc, size), _encoded_truncation(self.name, self.native.trunc)
        error, index = Spec((), np.finfo(a.dtype).dtype), Spec((k,), np.dtype("int32"))
        kept = *_kept_specs(self.native, a, k), error
        results = self._request("factor", trunc, (a,), (*kept, index, *whole))(a)
        return results[: len(kept)], _Cut(results[len(kept)], results[len(kept) + 1 :])

    def discrete(self, aux: _Cut | None) -> dict[str, Array]:
        return {} if aux is None else without_solver((aux.index > 0).sum(axis=-1, dtype="int32"))

    def pullback(self, backend: Backend, point: Point, cotangents: Arrays) -> Derivative:
        a, *hints = point.inputs
        if self.form == "truncated":
            inputs = a, point.aux.index, *point.aux.whole, *cotangents
        else:
            inputs = a, *(point.outputs if self.form == "whole" else ()), *cotangents
        specs = Spec(a.shape[-2:], a.dtype), Spec((len(_PROBLEMS),), np.dtype("float32"))
        request = self._request("factor_pullback", [p.kind for p in _PROBLEMS], inputs, specs)
        gradient, sizes = request(*inputs)
        # Julia has judged the cotangents. This puts its findings in our words.
        form, tol = self.native.other_form, tolerances(self.options, a.dtype)
        findings = (
            Finding.certain(
                self.name, problems.worded(p, form, tol), sizes[..., i] >= 0, sizes[..., i]
            )
            for i, p in enumerate(_PROBLEMS)
        )
        return Derivative((gradient, *[None] * len(hints)), findings)


def _native(rule: R) -> R:
    return replace(rule, options=replace(rule.options, backend=None))


def without_julia(rule: Rule, reason: str = f"has only {', '.join(FUNCTIONS)}") -> Rule:
    """The native rule, for a call that Julia cannot serve: an error unless a block asked for it."""
    if not rule.options.backend:
        return rule
    if not resolve(rule.name, {}, ()).backend:
        raise ValueError(f"{rule.name}: backend='julia' {reason}; leave the option out here")
    return _native(rule)


def only_if_named(rule: R, given: Mapping[str, Any]) -> R:
    """The rule for a function that goes to Julia only if the call's own options, `given`, say so.

    Programs rely on `svd_split` and `eigh_subspace` being native inside `options(backend="julia")`,
    with forward mode, second derivatives and every algorithm.
    """
    return rule if given.get("backend") else _native(rule)


def in_julia(native: Rule, wanted: tuple[str, ...], a: Array) -> Rule:
    """The rule that gives the `wanted` outputs of `native` from Julia, where there is one."""
    name, kind = native.name, _KINDS.get(type(native))
    if kind is None or getattr(native, "mirrored", False):
        return without_julia(native)
    form = "values" if wanted == (native.values_output,) else "whole"
    algorithms = ["auto", *_DRIVERS[kind], *["full"] * isinstance(native, TruncatedRule)]
    if (alg := native.options.alg) not in algorithms:
        raise ValueError(f"{name}: backend='julia' has no alg={alg!r}, only {algorithms}")
    if isinstance(native, TruncatedRule):
        form, _ = "truncated", _encoded_truncation(name, native.trunc)
    require_host(name, a)
    return FactorizationRule(name, native.options, native, form)
