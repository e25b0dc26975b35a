"""The rule that does for a `Diagonal` what a given rule does for a dense matrix."""

from dataclasses import replace

from .._rules.common.base import Rule
from .._rules.common.truncated import TruncatedRule
from .._rules.diagonal.branches import DiagonalPowerRule
from .._rules.diagonal.entrywise import DiagonalExponentialRule, DiagonalPartRule, DiagonalPolarRule
from .._rules.diagonal.spectrum import DiagonalSpectrumRule
from .._rules.eig.vectors import EigRule
from .._rules.eigh.vectors import EighRule
from .._rules.functions.frechet import ExponentialRule, LogarithmRule, WholePowerRule
from .._rules.functions.projection import ProjectionRule
from .._rules.functions.roots import PowerRule, SquareRootRule
from .._rules.null.completion import NullRule
from .._rules.qr.orth import OrthRule
from .._rules.qr.triangular import QrRule
from .._rules.svd.polar import PolarRule
from .._rules.svd.split import SvdSplitRule
from .._rules.svd.vectors import SvdRule
from .layouts import Layout

# What each output of a dense SVD or eigendecomposition is, where its name does not say.
_ROLES = {
    "u": "left",
    "v": "left",
    "p": "left",
    "vh": "right",
    "s": "values",
    "w": "values",
    "b": "block",
}


def _spectral(dense: SvdRule | EighRule | EigRule | TruncatedRule, layout: Layout) -> Rule:
    """It has only the outputs that the layout reads, since vectors cost n² to write down."""
    roles = {**_ROLES, "basis": "right_null" if dense.mirrored else "left_null"}
    fields = tuple(roles.get(name, name) for name in layout.reads)
    rule = DiagonalSpectrumRule(dense.name, dense.options, layout.reads, dense.kind, fields)
    rule = replace(rule, trunc=dense.trunc) if isinstance(dense, TruncatedRule) else rule
    return replace(rule, powers=dense.powers) if isinstance(dense, SvdSplitRule) else rule


def diagonal_form(dense: Rule, layout: Layout) -> tuple[Rule, Layout]:
    """The rule and the layout for a `Diagonal`, from those of the same call on a dense matrix."""
    common, diagonal_fields = (dense.name, dense.options), replace(layout, diagonal=True)
    match dense:
        case SvdRule() | EighRule() | EigRule() | TruncatedRule():
            return _spectral(dense, layout), layout
        case QrRule() | PolarRule():
            return DiagonalPolarRule(*common, dense.outputs), diagonal_fields
        case NullRule():
            return DiagonalPartRule(*common, ("c", "v", "basis"), "whole", dense.mirrored), layout
        case OrthRule():
            return DiagonalPartRule(*common, ("c", "v", "basis"), "whole"), diagonal_fields
        case ProjectionRule():
            part = "imaginary" if dense.anti else "real"
            return DiagonalPartRule(*common, ("part", "v", "basis"), part), diagonal_fields
        case ExponentialRule():
            return DiagonalExponentialRule(*common, dense.outputs), diagonal_fields
        case SquareRootRule() | LogarithmRule() | PowerRule() | WholePowerRule():
            return DiagonalPowerRule(*common, ("result",), dense.exponent), diagonal_fields
    raise TypeError(f"{dense.name} does not take a Diagonal; pass a.to_dense()")
