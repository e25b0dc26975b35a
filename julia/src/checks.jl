"What a pullback can find wrong with its cotangents, and the way out."
const PROBLEMS = Dict(
    :phase => "the loss depends on the phase of a vector. Use fixgauge = true",
    :cluster_basis =>
        "the loss depends on the basis among the vectors of repeated values. " *
        "Make it invariant under rotations of that basis. " *
        "A loss that also uses those values needs svd_split or eigh_subspace",
    :cluster_values =>
        "the loss uses repeated values in a way that their cotangents do not determine, " *
        "so the gradient may be wrong. If it tells them apart, it has no derivative. " *
        "Otherwise use the factors of svd_split or eigh_subspace, and not their info.values",
    :near_ties =>
        "values lie so close that rounding changes the gradient. " *
        "Discard them, or use svd_split or eigh_subspace",
    :cut =>
        "the truncation cuts through repeated values, so the derivative does not exist. " *
        "Use truncrank(k; multiplet_tol), or trunctol(; rtol) if the values are zeros",
    :null_vectors =>
        "the loss depends on the vectors of a zero singular value. " *
        "Discard the zeros with trunctol(; rtol)",
    :null_values =>
        "the loss depends on a zero singular value, which has no derivative. " *
        "Discard the zeros with trunctol(; rtol)",
    :null_power =>
        "a kept singular value is zero, and its root or inverse has no derivative. Discard the " *
        "zeros with trunctol(; rtol), or use the powers (1, 0), or (0, 1) for a wide matrix",
    :bond_basis =>
        "the loss changes when a unitary rotates the new bond, so the gradient is not that of " *
        "the returned factors. Contract the bond or, for a fixed basis, use svd_trunc or eigh_trunc",
    :dependent_columns =>
        "the matrix has a dependent column, and the loss reaches the part of the factors that " *
        "it does not determine. Use svd_trunc with trunctol(; rtol)",
    :rounding =>
        "the matrix is so close to rank-deficient that rounding changes the gradient. " *
        "Use svd_trunc with trunctol(; rtol)",
    :defective =>
        "the loss reaches an eigenvalue at which the matrix is defective, or so ill-conditioned " *
        "that rounding cannot tell. Leave that value out of the loss",
    :ill_conditioned =>
        "the loss reaches an eigenvalue that is simple but ill-conditioned; the size is its " *
        "condition number. Factor a similar matrix that is closer to normal",
)

"""
The findings of one pullback: for each problem, its largest excess relative to `size`, the norm of
the cotangents, which have this many `entries`.

Near an optimum a cotangent is partly or wholly rounding noise, in proportion to the terms of the
loss. Their size is taken to be `unit`.
"""
struct Checks
    tol::Tolerances
    size::Float64
    entries::Int
    unit::Float64
    uses_values::Bool
    uses_vectors::Bool
    found::Dict{Symbol,Float64}
end

"""
For the cotangents `bars` as given, with `nothing` for absent ones, and as `rescaled` for a matrix of
magnitude 1. The one at the place `graded` belongs to the values.
"""
function Checks(tol::Tolerances, bars::Vector{Any}, rescaled::Tuple, error_bar, unit, graded::Int)
    uses_values = !isnothing(bars[graded])
    uses_vectors = count(!isnothing, bars) > uses_values
    entries = max(sum(bar -> isnothing(bar) ? 0 : length(bar), bars), 1)
    size = sum(map(norm, rescaled)) + abs(something(error_bar, 0.0))
    return Checks(tol, size, entries, unit, uses_values, uses_vectors, Dict{Symbol,Float64}())
end

"A loss of factors of a tiny `size` is tiny too, and a fixed floor would hide its faults."
typical_loss(tol::Tolerances, size) = min(size / tol.eps^0.25, 1.0)^2

function record!(checks::Checks, problem::Symbol, size)
    checks.tol.gauge > 0 && (checks.found[problem] = max(get(checks.found, problem, 0.0), size))
    return nothing
end

"What may be overlooked of a cotangent that is itself more than noise."
minor_noise(checks::Checks, size) = min(100 * checks.tol.noise * checks.unit, 0.03 * size)

"Record a `problem` whose largest entry is `excess`, unless the whole cotangent is noise."
function flag!(checks::Checks, problem::Symbol, excess; size = checks.size, tol = nothing)
    minor = isnothing(tol) ? minor_noise(checks, checks.size) / sqrt(checks.entries) : 0.0
    # Far below the size of rounding, it is the loss that is tiny.
    is_noise = 1 / 64 <= checks.size / (checks.tol.faint_noise * checks.unit) < 1
    if !is_noise && excess > something(tol, checks.tol.gauge) * size + minor
        record!(checks, problem, size > 0 ? excess / size : excess)
    end
    return nothing
end

"Record a dependence on a gauge, along which the loss has slopes `torques` of at most `size`."
function flag_turning!(checks::Checks, problem::Symbol, torques, size)
    excess, allowed = norm(torques), checks.tol.gauge * size + minor_noise(checks, size)
    if excess > max(allowed, checks.tol.noise * checks.unit)
        record!(checks, problem, excess / size)
    end
    return nothing
end

flag_phases!(checks::Checks, torques) = flag_turning!(checks, :phase, torques, checks.size)

"How far the cotangents of two tied values differ, beyond what a smooth loss would make them."
spread(tol::Tolerances, x, y) = abs(x - y) - 8 * tol.degeneracy * max(abs(x), abs(y))

function warn(name, found::Dict{Symbol,Float64})
    for (problem, relative_size) in found
        @warn "$name: $(PROBLEMS[problem])." problem relative_size
    end
end
