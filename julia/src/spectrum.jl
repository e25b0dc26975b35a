const ENDS = (:largest_magnitude, :smallest_magnitude, :largest, :smallest)

by_magnitude(which::Symbol) = which in (:largest_magnitude, :smallest_magnitude)

"A real key that is largest at the end of the spectrum that `which` names."
function priority(x, which::Symbol)
    key = Float64(by_magnitude(which) ? abs(x) : real(x))
    return which in (:largest_magnitude, :largest) ? key : -key
end

"""
The permutation that puts the end `which` first.

Keys within a relative √eps tie. Ties go to the larger real part, then the larger imaginary part.
"""
function ranking(values::Vector{T}, which::Symbol = :largest_magnitude) where {T}
    keys = [Float64[priority(x, which) for x in values]]
    by_magnitude(which) && push!(keys, Float64[real(x) for x in values])
    # The real part again, or values that tie in everything would stay in LAPACK's order.
    T <: Complex && push!(keys, Float64[imag(x) for x in values], last(keys))
    slack = Float64[abs(x) * sqrt(eps(real(T))) for x in values]
    return rank_by(collect(eachindex(values)), keys, slack)
end

"Sort `indices` by the first key, and each run of ties by the keys that follow."
function rank_by(indices::Vector{Int}, keys::Vector{Vector{Float64}}, slack::Vector{Float64})
    (isempty(keys) || length(indices) < 2) && return indices
    key = first(keys)
    order = sort(sort(indices); by = i -> 0.0 - key[i], alg = MergeSort)
    for run in runs_of_ties(key[order], slack[order])
        order[run] = rank_by(order[run], keys[2:end], slack)
    end
    return order
end

"""
The ranges of a descending `key` that tie.

In a dense spectrum each value ties with the next, so a chain is cut at every multiple of the slack
of its first value.
"""
function runs_of_ties(key::Vector{Float64}, slack::Vector{Float64})
    piece(i, chain) = slack[chain] > 0 ? floor((key[chain] - key[i]) / slack[chain]) : 0.0
    runs, chain, start = UnitRange{Int}[], 1, 1
    for i in 2:length(key)
        apart = key[i - 1] - key[i] > slack[i]
        if apart || piece(i - 1, chain) < piece(i, chain)
            push!(runs, start:(i - 1))
            start = i
        end
        apart && (chain = i)
    end
    return push!(runs, start:length(key))
end

"Which values can be told apart in a spectrum whose largest magnitude is `top`."
struct Resolution
    tol::Tolerances
    top::Float64
end

negligible(r::Resolution, x) = abs(x) <= r.tol.rank * r.top

"The gap up to which `x` and `y` count as equal."
width(r::Resolution, x, y) = r.tol.degeneracy * max(abs(x), abs(y)) + r.tol.rank * r.top

tied(r::Resolution, x, y) = abs(x - y) <= width(r, x, y)

"`1 / gap`, or its Lorentzian."
function inverse(r::Resolution, gap)
    gap *= 1.0
    return r.tol.broadening == 0 ? inv(gap) : conj(gap) / (abs2(gap) + (r.tol.broadening * r.top)^2)
end
