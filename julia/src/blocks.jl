"""
A truncation that singles out no basis among the kept vectors. Its last factor is the kept *block*:
a matrix that is diagonal, while its derivative is not. So no gap between kept values is divided by,
and the pullback is exact, however they repeat, for a loss that a unitary on the new bond leaves
unchanged.

Each form has the `underlying` kind that it cuts, the `bond_axes` of its factors, their `degrees`
(they grow by `cᵈ` if the matrix grows by `c`), `arranged`, `pull_block`, and a field `which` for the
end of the spectrum that is kept.

`pull_block` finds only `M̄`, the cotangent of the kept block of `dA`. What couples kept and discarded
vectors is the same as for the underlying kind, whose `pull` supplies it.
"""
abstract type BlockForm end

factorization(form::BlockForm, A::Matrix, options::Options) =
    factorization(underlying(form), A, options)

spectrum_of(form::BlockForm, factors) = factors[graded(underlying(form))]

function resolution_of(form::BlockForm, factors, options::Options)
    values = spectrum_of(form, factors)
    return Resolution(Tolerances(options, eltype(values)), largest(values))
end

function truncation(form::BlockForm, factors, @nospecialize(trunc::Truncation), options::Options)
    parts, kept, lost = truncation(underlying(form), factors, trunc, options)
    return arranged(form, parts, resolution_of(form, factors, options)), kept, lost
end

"As for a `Kind`. `factors` are those of the underlying one, and `bars` belong to those of `form`."
function gradient(
    form::BlockForm,
    A::Matrix{T},
    factors::NTuple{N,Array},
    bars::Vector{Any},
    kept::Vector{Int},
    error_bar::Union{Nothing,Float64},
    options::Options,
) where {T,N}
    scale, tol = magnitude(A), Tolerances(options, T)
    unit = normalised(underlying(form), factors, scale)
    given = ntuple(Val(N)) do i
        like = zeros(T, map(length, along(A, bond_axes(form)[i], kept)))
        bar = embedded(like, bars[i], BOTH_AXES, nothing)
        # Times scale^(degree - 1), in steps that are exact and stay within range.
        foreach(_ -> rmul!(bar, inv(sqrt(scale))), 1:Int(2 - 2 * degrees(form)[i]))
        return bar
    end

    used = Float64[d for (d, bar) in zip(degrees(form), bars) if !isnothing(bar)]
    loss = typical_loss(tol, any(>(0), used) || !isnothing(error_bar) ? scale : 1.0) / scale
    resolution = resolution_of(form, unit, options)
    if any(<(0), used)  # A huge factor has a tiny cotangent, which is no noise.
        inverses = raised(spectrum_of(form, unit)[kept], minimum(used), resolution)
        loss *= typical_loss(tol, inv(scale)) / max(norm(inverses), 1)
    end
    checks = Checks(tol, bars, given, error_bar, loss, N)
    isempty(A) && return zero(A), checks.found

    cut = Cut(true, mask_of(kept, minimum(size(A))), something(error_bar, 0.0), true)
    return pull_block(form, A * inv(scale), unit, given, kept, resolution, cut, checks), checks.found
end

"`values .^ p`, where a negative power of a zero is 0."
function raised(values::Vector{R}, p::Float64, resolution::Resolution) where {R}
    return R[p < 0 && negligible(resolution, x) ? 0 : x^R(p) for x in values]
end

"""
Take from `M̄` the cotangents of single values, but not of the `exempt`, and return them for the whole
spectrum `λ`. The underlying `pull` compares those across the cut. What stays in `M̄` is checked here:
it must not reach a value that ties with a discarded one.
"""
function take_values!(M̄::Matrix, λ, kept, exempt, resolution::Resolution, cut::Cut, checks::Checks)
    λ̄, discarded = zero(λ), λ[findall(!, cut.kept)]
    own = findall(!, exempt)
    for j in own
        λ̄[kept[j]] = real(M̄[j, j])
        M̄[j, j] -= λ̄[kept[j]]
    end
    twins = filter(j -> any(x -> tied(resolution, x, λ[kept[j]]), discarded), own)
    flag!(checks, :cut, max(largest(M̄[:, twins]), largest(M̄[twins, :])))
    return λ̄
end

"""
The findings for a cotangent `λ̄` of the kept `values` themselves, which unlike the block do single
out a basis. `singular` values have no derivative at zero.
"""
function check_values(values, λ̄, singular::Bool, resolution::Resolution)
    tol, top = resolution.tol, resolution.top
    checks = Checks(tol, Any[λ̄], (λ̄,), nothing, typical_loss(tol, top), 1)
    null = Bool[singular && negligible(resolution, x) for x in values]
    flag!(checks, :null_values, largest(λ̄[null]))
    for j in eachindex(values), i in 1:(j - 1)
        (tied(resolution, values[i], values[j]) && !(null[i] && null[j])) || continue
        unequal = spread(tol, λ̄[i], λ̄[j]) - tol.gauge * checks.size
        flag!(checks, :cluster_values, unequal; tol = strict(tol))
    end
    return checks.found
end
