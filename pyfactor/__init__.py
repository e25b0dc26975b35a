"""Differentiable matrix factorizations: exact or loud, and fast on a GPU."""

import sys as _sys
from importlib import import_module as _import_module

from . import _pickles, _torch, julia, quimb  # noqa: F401 (`_torch` plugs itself in)
from ._algorithms.fixed_point import FixedPointInfo
from ._api.eig import eig_full, eig_trunc, eig_vals
from ._api.eigh import eigh_full, eigh_function, eigh_subspace, eigh_trunc, eigh_vals
from ._api.fixed_points import fixed_point, match_gauge
from ._api.gen_eig import (
    gen_eig_full,
    gen_eig_vals,
    gen_eigh_full,
    gen_eigh_subspace,
    gen_eigh_vals,
)
from ._api.matrix_functions import exponential, logarithm, power, squareroot
from ._api.null import left_null, left_null_trunc, lq_null, qr_null, right_null, right_null_trunc
from ._api.predicates import is_antihermitian, is_hermitian, is_isometric, is_unitary
from ._api.projections import project_antihermitian, project_hermitian, project_isometric
from ._api.projectors import oblique_projectors
from ._api.qr import left_orth, lq_compact, lq_full, qr_compact, qr_full, qr_pivoted, right_orth
from ._api.schur import schur_full, schur_vals
from ._api.sectors import svd_split_blocks, svd_trunc_blocks
from ._api.svd import left_polar, right_polar, svd_compact, svd_full, svd_split, svd_trunc, svd_vals
from ._api.triangular import solve_triangular
from ._calls.derivatives import pullback, pushforward
from ._calls.diagonal import Diagonal
from ._calls.operators import Operator, Product
from ._calls.results import (
    LQ,
    QR,
    SVD,
    Eigen,
    FixedPoint,
    GaugeMatch,
    LeftOrth,
    LeftPolar,
    MatchInfo,
    PivotedQR,
    Projectors,
    RightOrth,
    RightPolar,
    Schur,
    Split,
    Subspace,
    TruncatedEigen,
    TruncatedNull,
    TruncatedSVD,
    TruncationInfo,
    TwoSidedEigen,
)
from ._calls.sector_layout import SectorInfo, SectorSplit, SectorSVD
from ._core.errors import (
    ConvergenceWarning,
    DegeneracyWarning,
    GaugeWarning,
    NoKernelError,
    PyfactorWarning,
)
from ._core.options import options
from ._core.truncation import Truncation, notrunc, truncerror, truncfilter, truncrank, trunctol
from ._core.warnings import Diagnostic, diagnostics

__version__ = "0.1.0"

__all__ = [
    "LQ",
    "QR",
    "SVD",
    "ConvergenceWarning",
    "DegeneracyWarning",
    "Diagnostic",
    "Diagonal",
    "Eigen",
    "FixedPoint",
    "FixedPointInfo",
    "GaugeMatch",
    "GaugeWarning",
    "LeftOrth",
    "LeftPolar",
    "MatchInfo",
    "NoKernelError",
    "Operator",
    "PivotedQR",
    "Product",
    "Projectors",
    "PyfactorWarning",
    "RightOrth",
    "RightPolar",
    "Schur",
    "SectorInfo",
    "SectorSVD",
    "SectorSplit",
    "Split",
    "Subspace",
    "TruncatedEigen",
    "TruncatedNull",
    "TruncatedSVD",
    "Truncation",
    "TruncationInfo",
    "TwoSidedEigen",
    "diagnostics",
    "eig_full",
    "eig_trunc",
    "eig_vals",
    "eigh_full",
    "eigh_function",
    "eigh_subspace",
    "eigh_trunc",
    "eigh_vals",
    "exponential",
    "fixed_point",
    "gen_eig_full",
    "gen_eig_vals",
    "gen_eigh_full",
    "gen_eigh_subspace",
    "gen_eigh_vals",
    "is_antihermitian",
    "is_hermitian",
    "is_isometric",
    "is_unitary",
    "julia",
    "left_null",
    "left_null_trunc",
    "left_orth",
    "left_polar",
    "logarithm",
    "lq_compact",
    "lq_full",
    "lq_null",
    "match_gauge",
    "notrunc",
    "oblique_projectors",
    "options",
    "power",
    "project_antihermitian",
    "project_hermitian",
    "project_isometric",
    "pullback",
    "pushforward",
    "qr_compact",
    "qr_full",
    "qr_null",
    "qr_pivoted",
    "quimb",
    "right_null",
    "right_null_trunc",
    "right_orth",
    "right_polar",
    "schur_full",
    "schur_vals",
    "solve_triangular",
    "squareroot",
    "svd_compact",
    "svd_full",
    "svd_split",
    "svd_split_blocks",
    "svd_trunc",
    "svd_trunc_blocks",
    "svd_vals",
    "truncerror",
    "truncfilter",
    "truncrank",
    "trunctol",
]

_pickles.keep_readable(_sys.modules[__name__])
# Now, and not at the first JAX array: `jit` must know our results as pytrees before it meets one.
try:
    _import_module("jax")
except ImportError:
    pass  # Everything works on NumPy and CuPy arrays without it.
else:
    _import_module("._jax", __name__)
