# backend="julia". Python's shapes do not depend on the data, so truncated factors are padded with
# zeros, and so are the kept indices.

const KINDS = Dict{String,Kind}("qr" => QR(), "svd" => SVD(), "eigh" => Eigh(), "eig" => Eig())

kind_of(name::String) = KINDS[name]

"A block form, from the end of the spectrum that it keeps, and its powers if it is a split."
function kind_of(encoded::Vector{Any})
    name, which, powers... = encoded
    return name == "svd" ? Split(Symbol(which), powers) : Subspace(Symbol(which))
end

function options_of(encoded::Vector{Any})
    alg, fixgauge, gauge_tol, degeneracy_tol, rank_tol, broadening = encoded
    return Options(Symbol(alg), fixgauge, gauge_tol, degeneracy_tol, rank_tol, broadening)
end

function strategy_of(encoded::Vector{Any})::Truncation
    name, x... = encoded
    name == "all" && return notrunc()
    name == "rank" && return truncrank(x[1]; which = Symbol(x[2]), multiplet_tol = x[3])
    name == "tol" && return trunctol(atol = x[1], rtol = x[2])
    name == "error" && return truncerror(atol = x[1], rtol = x[2], p = x[3])
    name == "and" && return strategy_of(x[1]) & strategy_of(x[2])
    name == "or" && return strategy_of(x[1]) | strategy_of(x[2])
    return error("unknown truncation $(repr(name))")
end

poison!(x::Array{T}) where {T} = fill!(x, T <: Integer ? 0 : NaN)

function padded!(out::Array{T,N}, x::Array{<:Any,N}) where {T,N}
    size(out) == size(x) && return copyto!(out, x)
    fill!(out, 0)[axes(x)...] = x
    return out
end

"""
From `A` to the factors for the form "whole", to the values for "values", and for "truncated" to the
kept factors, the error, the kept indices and the whole factors.
"""
function factor_operation(encoded_kind, form::String, encoded_options, encoded_trunc)
    kind, options = kind_of(encoded_kind), options_of(encoded_options)
    trunc = form == "truncated" ? strategy_of(encoded_trunc) : nothing
    return function (inputs::Vector{Any}, outputs::Vector{Any})
        A = only(inputs)
        all(isfinite, A) || return foreach(poison!, outputs)
        form == "values" && return padded!(only(outputs), PyFactor.values_alone(kind, A, options))
        factors = PyFactor.factorization(kind, A, options)
        results = collect(Any, factors)
        if !isnothing(trunc)
            parts, kept, lost = PyFactor.truncation(kind, factors, trunc, options)
            results = Any[parts..., fill(lost), kept, factors...]
        end
        return foreach(padded!, outputs, results)
    end
end

"""
From `A`, the results of `factor_operation` that are needed, and the cotangents, to `Ā` and the size
of each of the `problems`, or -1 for one that was not found.
"""
function factor_pullback_operation(encoded_kind, form::String, encoded_options, problems)
    kind, options = kind_of(encoded_kind), options_of(encoded_options)
    return function (inputs::Vector{Any}, outputs::Vector{Any})
        A, (Ā, sizes) = popfirst!(inputs), outputs
        fill!(sizes, -1)
        all(isfinite, A) || return poison!(Ā)
        gradient, found = if form == "values"
            PyFactor.values_gradient(kind, A, only(inputs), options)
        else
            factors_gradient(kind, A, form == "truncated", inputs, options)
        end
        for (problem, size) in found
            sizes[findfirst(==(String(problem)), problems)] = size
        end
        return padded!(Ā, gradient)
    end
end

function factors_gradient(kind, A::Matrix, truncated::Bool, arrays, options::Options)
    bonds = PyFactor.bond_axes(kind)
    kept = truncated ? Int[i for i in popfirst!(arrays)::Vector{Int32} if i > 0] : nothing
    factors, bars = Tuple(arrays[1:length(bonds)]), arrays[(length(bonds) + 1):end]
    error_bar = nothing
    if truncated
        given = pop!(bars)
        error_bar = isnothing(given) ? nothing : Float64(given[])
        for (i, bar) in enumerate(bars)
            isnothing(bar) || (bars[i] = bar[PyFactor.along(bar, bonds[i], eachindex(kept))...])
        end
    end
    return PyFactor.gradient(kind, A, factors, bars, kept, error_bar, options)
end
