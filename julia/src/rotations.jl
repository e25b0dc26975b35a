"""
The cotangent of the Hermitian part `H` of a perturbation, in the orthonormal basis of its vectors.

Perturbation theory moves value `j` by `H[j, j]`, and adds `H[i, j] / (λ[j] - λ[i])` of vector `i` to
vector `j`. That rotation is anti-Hermitian, so only the anti-Hermitian part of the overlap `K` of the
vectors with their cotangents reaches `H`. Tied pairs contribute nothing, and are checked instead,
unless both are among the `exempt`.
"""
function hermitian_cotangent(
    K::Matrix{T}, λ, λ̄, exempt, resolution::Resolution, cut::Cut, fixgauge::Bool, checks::Checks
) where {T}
    λ̄ = with_error(λ, λ̄, cut, resolution)
    H̄ = zero(K)
    reach = [largest(K[cut.kept, j]) for j in eachindex(λ)]
    fixgauge || cut.as_block || flag_phases!(checks, imag(diag(K)))
    for j in eachindex(λ)
        H̄[j, j] = λ̄[j]
        for i in 1:(j - 1)
            if in_block(cut, i, j)
                continue
            elseif !tied(resolution, λ[i], λ[j])
                H̄[i, j] = skew(K, i, j) * inverse(resolution, λ[j] - λ[i])
                H̄[j, i] = conj(H̄[i, j])
            elseif exempt[i] && exempt[j]
                continue
            elseif cut.kept[i] && cut.kept[j]
                both = max(reach[i], reach[j])
                check_cluster!(checks, K, λ̄, i, j, both)
                H̄[i, j] = best_estimate(K, λ, λ̄, i, j, both, checks.tol.eps)
                H̄[j, i] = conj(H̄[i, j])
            elseif cut.kept[i] || cut.kept[j]
                flag!(checks, :cut, max(2abs(skew(K, i, j)), abs(λ̄[i] - λ̄[j])))
            end
        end
    end
    return H̄
end

"""
The entry for two tied values. If the loss uses them and mixes their vectors, dropping it is wrong,
and the quotient is only off by `eps / gap`. For any other loss the numerator is rounding.
"""
function best_estimate(K, λ, λ̄, i, j, reach, eps)
    mixed = abs(K[i, j] - skew(K, i, j)) > sqrt(eps) * reach
    divisible = abs(λ[j] - λ[i]) > 8eps * max(abs(λ[i]), abs(λ[j])) + eps^2
    used = !(iszero(λ̄[i]) && iszero(λ̄[j]))
    return mixed && divisible && used ? skew(K, i, j) / (λ[j] - λ[i]) : zero(eltype(K))
end

"""
Check two kept vectors of one value. A loss that turns with them depends on the gauge. A loss that
weighs their values differently, or mixes them while it uses the values, needs the off-diagonal
entry of a matrix of values, and a vector of values has none.
"""
function check_cluster!(checks::Checks, K, λ̄, i, j, reach)
    tol = checks.tol
    flag!(checks, :cluster_basis, abs(skew(K, i, j)))
    checks.uses_values || return nothing
    unequal = spread(tol, λ̄[i], λ̄[j]) - tol.gauge * checks.size
    mixed = abs(K[i, j] - skew(K, i, j)) - tol.gauge * reach
    return flag!(checks, :cluster_values, max(unequal, mixed); tol = strict(tol))
end

"""
Check the kept values that are close but do not tie. The rounding in `K` is divided by their gap.
That matters if the gradient, `P̄` in their basis and of size `beyond` outside it, is far below
`K / gap`.
"""
function check_near_ties!(checks::Checks, K, λ, P̄, beyond, resolution::Resolution, cut::Cut)
    cut.as_block && return nothing
    kept, discarded = findall(cut.kept), findall(!, cut.kept)
    top, amplified = 0.0, 0.0
    for j in kept
        reach = Float64(largest(K[kept, j]))
        top = max(top, reach)
        for i in kept
            tied(resolution, λ[i], λ[j]) && continue
            amplified = max(amplified, reach * abs(inverse(resolution, λ[j] - λ[i])))
        end
    end
    amplified > 0 || return nothing
    across = largest(P̄[discarded, kept]) + largest(P̄[kept, discarded])
    size = top / resolution.top + largest(P̄[kept, kept]) + across + beyond
    return flag!(checks, :near_ties, checks.tol.eps * amplified; size, tol = 100checks.tol.gauge)
end
