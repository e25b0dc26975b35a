struct QR <: Kind end

algorithms(::QR) = (:auto, :householder)
graded(::QR) = 2
bond_axes(::QR) = (2, 1)

function factor(::QR, A::Matrix{T}, ::Options) where {T}
    (m, n), k = size(A), minimum(size(A))
    k == 0 && return zeros(T, m, 0), zeros(T, 0, n)
    _, reflectors = LAPACK.geqrf!(A)
    R = triu!(A[1:k, :])
    Q = LAPACK.orgqr!(A[:, 1:k], reflectors)
    turns = [phase(R[j, j]) for j in 1:k]
    rmul!(Q, Diagonal(turns))
    lmul!(Diagonal(conj(turns)), R)
    foreach(j -> R[j, j] = real(R[j, j]), 1:k)
    return Q, R
end

"How many columns come before the first that depends on its predecessors."
function independent_columns(R, tol::Tolerances)
    k = size(R, 1)
    dependent(j) = real(R[j, j]) <= tol.rank * largest(column(R, j))
    return something(findfirst(dependent, 1:k), k + 1) - 1
end

#=
Split A = [A₁ A₂] after its r independent columns. Then A₁ = Q₁R₁₁ is a QR of full rank, and
R₁₂ = Q₁ᴴA₂ is a plain product, which adds A₂R̄₁₂ᴴ to Q̄₁. That covers wide matrices too.

At full rank, QᴴdA R⁻¹ = QᴴdQ + dR R⁻¹ is an anti-Hermitian matrix plus an upper triangular one with
a real diagonal. The adjoint of that splitting gives Ā = (Q̄ + Q M) R⁻ᴴ, where M is the Hermitian
matrix whose upper triangle is that of R̄Rᴴ - QᴴQ̄.
=#
function pull(::QR, A::Matrix{T}, (Q, R), (Q̄, R̄), ::Cut, ::Bool, checks::Checks) where {T}
    r = independent_columns(R, checks.tol)
    head, tail = 1:r, (r + 1):size(A, 2)
    triu!(R̄)
    Q₁, R₁₁ = Q[:, head], R[head, head]
    Q̄₁ = Q̄[:, head] + A[:, tail] * R̄[head, tail]'
    M = R̄[head, head] * R₁₁' - Q₁' * Q̄₁
    for j in head
        M[j, j] = real(M[j, j])
        foreach(i -> M[j, i] = conj(M[i, j]), 1:(j - 1))
    end
    Ā = similar(A)
    Ā[:, head] = solve_triangular(R₁₁, Q̄₁ + Q₁ * M; side = :right, adjoint = true)
    Ā[:, tail] = Q * R̄[:, tail]
    check_columns!(checks, R, Q̄, R̄, Ā, r)
    return Ā
end

function check_columns!(checks::Checks, R, Q̄, R̄, Ā, r)
    tol, weight, size_with_gradient = checks.tol, largest(R̄), checks.size + largest(Ā)
    for j in axes(R, 1)
        on_column = largest(column(Q̄, j))
        if j > r
            flag!(checks, :dependent_columns, on_column + largest(R̄[j, :]))
        else
            # The solve divides the rounding in each column by its pivot.
            rounding = tol.eps * (on_column + largest(R[j, :]) * weight) / real(R[j, j])
            flag!(checks, :rounding, rounding; size = size_with_gradient, tol = tol.gauge / 10)
        end
    end
end
