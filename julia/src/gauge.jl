"The index of the largest entry, near-ties going to the first."
function pivot(v::AbstractVector{T}) where {T}
    # The vectors have norm 1, so squares are safe, and they cost less than moduli.
    threshold = maximum(abs2, v) * (1 - sqrt(eps(real(T))))^2
    return findfirst(x -> abs2(x) >= threshold, v)::Int
end

"`x / |x|`, and 1 at 0. Twice, since the modulus of a subnormal number has few digits."
phase(x) = iszero(x) ? one(x) : sign(sign(x))

"Make each column's pivot real and positive, and return the factors that did so."
function fix_phases!(V::Matrix{T}) where {T}
    turns = ones(T, size(V, 2))
    for j in axes(V, 2)
        p = pivot(column(V, j))
        turns[j] = conj(phase(V[p, j]))
        for i in axes(V, 1)
            V[i, j] *= turns[j]
        end
        V[p, j] = real(V[p, j])
    end
    return turns
end

"`∂L/∂θ` for each column, as that column of `V` turns by `exp(iθ)`."
torques(V, V̄) = [imag(dot(column(V, j), column(V̄, j))) for j in axes(V, 2)]

"""
Take `V̄` back through `fix_phases!`.

To keep its pivot `p` real, a column turns by `θ = -Im(dv[p]) / v[p]`, which changes the loss by
`θ * torque`.
"""
function unfix_phases!(V̄::Matrix{T}, V::Matrix{T}, torque) where {T}
    T <: Real && return V̄
    for j in axes(V, 2)
        p = pivot(column(V, j))
        V̄[p, j] -= im * torque[j] / real(V[p, j])
    end
    return V̄
end
