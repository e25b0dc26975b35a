struct SVD <: Spectral end

algorithms(::SVD) = (:auto, :gesdd, :gesvd)
graded(::SVD) = 2
bond_axes(::SVD) = (2, 1, 1)

"`job` is 'S' for the compact vectors and 'N' for none."
function lapack_svd(job::Char, A::Matrix{T}, alg::Symbol) where {T}
    isempty(A) && return zeros(T, size(A, 1), 0), real(T)[], zeros(T, 0, size(A, 2))
    alg === :gesdd && return LAPACK.gesdd!(job, A)
    if alg === :auto
        try
            return LAPACK.gesdd!(job, copy(A))
        catch failure
            # Divide and conquer fails to converge on rare matrices that QR iteration handles.
            failure isa LAPACKException || rethrow()
        end
    end
    return LAPACK.gesvd!(job, job, A)
end

spectrum(::SVD, A::Matrix, options::Options) = lapack_svd('N', A, options.alg)[2]

function factor(::SVD, A::Matrix, options::Options)
    U, S, Vh = lapack_svd('S', A, options.alg)
    options.fixgauge && lmul!(Diagonal(conj(fix_phases!(U))), Vh)
    return U, S, Vh
end

#=
Let P = UᴴdA V, a = UᴴdU and b = VᴴdV. Differentiating A v = s u and Aᴴu = s v gives

    (sⱼ - sᵢ)(a + b)ᵢⱼ = (P + Pᴴ)ᵢⱼ,    (sⱼ + sᵢ)(a - b)ᵢⱼ = (P - Pᴴ)ᵢⱼ.

So a + b is the rotation of a Hermitian eigenproblem, and a - b divides only by sums. Outside the
span of U, du = dA v / s, and likewise for V.
=#
function pull(::SVD, A::Matrix, (U, S, Vh), (Ū, S̄, V̄h), cut::Cut, fixgauge::Bool, checks::Checks)
    V, V̄ = copy(Vh'), copy(V̄h')
    fixgauge && unfix_phases!(Ū, U, torques(U, Ū) + torques(V, V̄))
    α, β = coordinates(U, Ū), coordinates(V, V̄)
    together, against = α + β, α - β
    resolution = Resolution(checks.tol, largest(S))
    null = Bool[negligible(resolution, s) for s in S]

    P̄ = hermitian_cotangent(together, S, S̄, null, resolution, cut, fixgauge, checks)
    for j in eachindex(S), i in eachindex(S)
        if in_block(cut, i, j)
            continue
        elseif !(null[i] && null[j])
            P̄[i, j] += skew(against, i, j) * inverse(resolution, S[i] + S[j])
        else
            flag!(checks, cut.kept[i] && cut.kept[j] ? :null_vectors : :cut, looseness(α, β, i, j))
        end
    end
    flag!(checks, :null_values, largest(S̄[null]))

    m, n = size(A)
    X = m == n ? similar(A, 0, 0) : outside!(m > n ? Ū - U * α : V̄ - V * β, S, null, cut, checks)
    check_near_ties!(checks, together, S, P̄, largest(X), resolution, cut)
    Ā = (m > n ? U * P̄ + X : U * P̄) * Vh
    return m < n ? Ā + U * X' : Ā
end

"How the loss depends on two null vectors, which turn and change sign on each side independently."
looseness(α, β, i, j) = abs(skew(α, i, j)) + abs(skew(β, i, j)) + min(abs(α[i, j]), abs(β[j, i]))

"Divide each column by its singular value. A zero ties with the zeros that a rectangle implies."
function outside!(X, S, null, cut::Cut, checks::Checks)
    flag!(checks, cut.truncated ? :cut : :null_vectors, largest(X[:, null]))
    return rmul!(X, Diagonal(eltype(X)[is_null ? 0 : inv(s) for (s, is_null) in zip(S, null)]))
end
