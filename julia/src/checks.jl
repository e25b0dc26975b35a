"What a pullback can find wrong with its cotangents, and the way out."
const PROBLEMS = Dict(
    :phase => "the loss depends on the phase of a vector. Use fixgauge = true",
    :cluster_basis =>
        "the loss depends on the basis among the vectors of repeated values. " *
        "Make it invariant under rotations of that basis",
    :cluster_values =>
        "the loss uses repeated values in a way that their cotangents do not determine, " *
        "so the gradient may be wrong. Move away from the degeneracy",
    :near_ties =>
        "values lie so close that rounding changes the gradient. " *
        "Discard them, or move them apart",
    :cut =>
        "the truncation cuts through repeated values, so the derivative does not exist. " *
        "Use truncrank(k; multiplet_tol), or trunctol(; rtol) if the values are zeros",
    :null_vectors =>
        "the loss depends on the vectors of a zero singular value. " *
        "Discard the zeros with trunctol(; rtol)",
    :null_values =>
        "the loss depends on a zero singular value, which has no derivative. " *
        "Discard the zeros with trunctol(; rtol)",
    :dependent_columns =>
        "the matrix has a dependent column, and the loss reaches the part of the factors that " *
        "it does not determine. Use svd_trunc with trunctol(; rtol)",
    :rounding =>
        "the matrix is so close to rank-deficient that rounding changes the gradient. " *
        "Use svd_trunc with trunctol(; rtol)",
    :defective =>
        "the loss reaches an eigenvalue at which the matrix is defective, or nearly so. " *
        "Keep only simple eigenvalues, with eig_trunc",
)

"""
The findings of one pullback: for each problem, its largest excess relative to `size`, the norm of
the cotangents. Near an optimum a whole cotangent is rounding noise, hence the absolute `floor`.
"""
struct Checks
    tol::Tolerances
    size::Float64
    floor::Float64
    uses_values::Bool
    uses_vectors::Bool
    found::Dict{Symbol,Float64}
end

function flag!(checks::Checks, problem::Symbol, excess; size = checks.size, tol = checks.tol.gauge)
    if checks.tol.gauge > 0 && excess > tol * size + checks.floor
        relative = size > 0 ? excess / size : excess
        checks.found[problem] = max(get(checks.found, problem, 0.0), relative)
    end
    return nothing
end

"How far the cotangents of two tied values differ, beyond what a smooth loss would make them."
spread(tol::Tolerances, x, y) = abs(x - y) - 8 * tol.degeneracy * max(abs(x), abs(y))

function warn(name, found::Dict{Symbol,Float64})
    for (problem, relative_size) in found
        @warn "$name: $(PROBLEMS[problem])." problem relative_size
    end
end
