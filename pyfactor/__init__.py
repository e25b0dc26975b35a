"""Differentiable matrix factorizations: exact or loud, and fast on a GPU."""

from . import julia
from ._errors import ConvergenceWarning, DegeneracyWarning, GaugeWarning, PyfactorWarning
from ._factorizations.derivatives import pullback, pushforward
from ._factorizations.eig import eig_full, eig_trunc, eig_vals
from ._factorizations.eigh import eigh_full, eigh_function, eigh_subspace, eigh_trunc, eigh_vals
from ._factorizations.qr import left_orth, qr_compact, right_orth
from ._factorizations.results import TruncationInfo
from ._factorizations.svd import (
    left_polar,
    right_polar,
    svd_compact,
    svd_split,
    svd_trunc,
    svd_vals,
)
from ._factorizations.triangular import solve_triangular
from ._options import options
from ._truncation import Truncation, notrunc, truncerror, truncfilter, truncrank, trunctol

__version__ = "0.1.0"

__all__ = [
    "ConvergenceWarning",
    "DegeneracyWarning",
    "GaugeWarning",
    "PyfactorWarning",
    "Truncation",
    "TruncationInfo",
    "eig_full",
    "eig_trunc",
    "eig_vals",
    "eigh_full",
    "eigh_function",
    "eigh_subspace",
    "eigh_trunc",
    "eigh_vals",
    "julia",
    "left_orth",
    "left_polar",
    "notrunc",
    "options",
    "pullback",
    "pushforward",
    "qr_compact",
    "right_orth",
    "right_polar",
    "solve_triangular",
    "svd_compact",
    "svd_split",
    "svd_trunc",
    "svd_vals",
    "truncerror",
    "truncfilter",
    "truncrank",
    "trunctol",
]
