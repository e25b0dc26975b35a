"""
A factorization. Each kind has `algorithms`, `factor` and `pull`, which see a matrix of magnitude 1,
and `graded`, the position of the factor that grows with the matrix.

A truncated form is the whole factorization followed by a choice of columns. So its pullback is that
of the whole one, with zero cotangents on all that was discarded.
"""
abstract type Kind end

"A kind whose `graded` factor is a vector of values. It also has `spectrum` and `bond_axes`."
abstract type Spectral <: Kind end

"""
Which values were `kept`, and the cotangent of the 2-norm of the others. If they are kept `as_block`,
`pull` leaves out how their vectors turn among themselves; see `BlockForm`.
"""
struct Cut
    truncated::Bool
    kept::Vector{Bool}
    error_bar::Float64
    as_block::Bool
end

in_block(cut::Cut, i, j) = cut.as_block && cut.kept[i] && cut.kept[j]

function validate(kind::Kind, A::Matrix{T}, options::Options) where {T}
    if !(options.alg in algorithms(kind))
        throw(ArgumentError("alg must be one of $(algorithms(kind)), got :$(options.alg)"))
    end
    Tolerances(options, T)
    all(isfinite, A) || throw(ArgumentError("the matrix of size $(size(A)) holds NaN or Inf"))
    return nothing
end

function factorization(kind::Kind, A::Matrix, options::Options)
    validate(kind, A, options)
    scale = magnitude(A)
    factors = factor(kind, A * inv(scale), options)
    rmul!(factors[graded(kind)], scale)
    return factors
end

function values_alone(kind::Spectral, A::Matrix, options::Options)
    validate(kind, A, options)
    scale = magnitude(A)
    return rmul!(spectrum(kind, A * inv(scale), options), scale)
end

const BOTH_AXES = 0

along(x::Vector, _, kept) = (kept,)
along(x::Matrix, axis, kept) = (axis == 2 ? axes(x, 1) : kept, axis == 1 ? axes(x, 2) : kept)

"The kept part of each factor, the indices `kept`, and the 2-norm of the discarded values."
function truncation(kind::Spectral, factors, @nospecialize(trunc::Truncation), options::Options)
    values = factors[graded(kind)]
    noise = Tolerances(options, eltype(values)).rank * largest(values)
    kept = select(trunc, Candidates(values, noise, kind isa SVD))
    parts = map((x, axis) -> x[along(x, axis, kept)...], factors, bond_axes(kind))
    return parts, kept, norm(deleteat!(copy(values), sort(kept)))
end

"A cotangent of the `kept` part of `x`, as one of all of `x`."
function embedded(x::Array{T,N}, @nospecialize(bar), axis::Int, kept) where {T,N}
    whole = zero(x)
    isnothing(bar) && return whole
    part = isnothing(kept) ? axes(x) : along(x, axis, kept)
    if size(bar) != map(length, part)
        throw(DimensionMismatch("a cotangent has size $(size(bar)), not $(map(length, part))"))
    end
    whole[part...] = convert(Array{T,N}, T <: Real ? real(bar) : bar)::Array{T,N}
    return whole
end

"The cotangents of all values: those given, and that of the error, which is 0 if it is noise."
function with_error(values, values_bar, cut::Cut, resolution::Resolution)
    lost = [keep ? zero(x) : x for (x, keep) in zip(values, cut.kept)]
    all(x -> negligible(resolution, x), lost) && return values_bar
    return values_bar + lost * real(eltype(lost))(cut.error_bar / norm(lost))
end

"The factors of the matrix divided by `scale`."
function normalised(kind::Kind, factors::NTuple{N,Array}, scale) where {N}
    return ntuple(i -> i == graded(kind) ? factors[i] * inv(scale) : factors[i], Val(N))
end

"""
`Ā` and the findings. `factors` are whole, and `bars` the cotangents of their `kept` parts; `kept`
is `nothing` for a form that does not truncate, and so is each absent cotangent.
"""
function gradient(
    kind::Kind,
    A::Matrix{T},
    factors::NTuple{N,Array},
    bars::Vector{Any},
    kept::Union{Nothing,Vector{Int}},
    error_bar::Union{Nothing,Float64},
    options::Options,
) where {T,N}
    scale, tol, g = magnitude(A), Tolerances(options, T), graded(kind)
    whole = ntuple(i -> embedded(factors[i], bars[i], bond_axes(kind)[i], kept), Val(N))
    # With A/scale for A, and L/scale for L, the gradient is unchanged.
    foreach(i -> i == g || rmul!(whole[i], inv(scale)), 1:N)
    unit = normalised(kind, factors, scale)

    sized = !isnothing(bars[g]) || !isnothing(error_bar)
    checks = Checks(tol, bars, whole, error_bar, typical_loss(tol, sized ? scale : 1.0) / scale, g)
    isempty(A) && return zero(A), checks.found

    n = minimum(size(A))
    cut = Cut(!isnothing(kept), mask_of(something(kept, 1:n), n), something(error_bar, 0.0), false)
    return pull(kind, A * inv(scale), unit, whole, cut, options.fixgauge, checks), checks.found
end
