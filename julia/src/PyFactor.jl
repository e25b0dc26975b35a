"""
QR, SVD and eigendecompositions on LAPACK, whole or truncated, with their pullbacks.

Order, gauge, tolerances and checks are those of the Python library pyfactor.

    (U, S, Vh, info), back = pullback(svd_trunc, A, truncrank(2))
    Ā = back((nothing, ones(2), nothing, nothing))
"""
module PyFactor

using LinearAlgebra
using LinearAlgebra: BlasFloat, checksquare

export qr_compact, svd_compact, svd_vals, svd_trunc, svd_split
export eigh_full, eigh_vals, eigh_trunc, eigh_subspace, eig_full, eig_vals, eig_trunc
export notrunc, truncrank, trunctol, truncerror, truncfilter
export pullback, solve_triangular

include("options.jl")
include("matrices.jl")
include("triangular.jl")
include("gauge.jl")
include("spectrum.jl")
include("truncation.jl")
include("checks.jl")
include("kinds.jl")
include("rotations.jl")
include("qr.jl")
include("svd.jl")
include("eigh.jl")
include("eig.jl")
include("blocks.jl")
include("split.jl")
include("subspace.jl")
include("interface.jl")
include("bridge/Bridge.jl")

end
