# Call pyfactor's factorizations and pullbacks on Julia arrays, through PythonCall.
#
#     JULIA_CONDAPKG_BACKEND=Null JULIA_PYTHONCALL_EXE=$(which python) julia pyfactor_from_julia.jl
#
# Julia's project needs PythonCall, and that Python needs pyfactor. Julia's arrays and pyfactor's
# cotangents need no conversion on the way in: dL = real(dot(Ā, dA)), as in ChainRules.

using LinearAlgebra, PythonCall, Random

const pf = pyimport("pyfactor")

"`svd_split` in the shape of `Zygote.pullback`. It is exact where the kept values repeat."
function split_with_pullback(A, rank)
    out, back = pf.pullback(pf.svd_split, A, rank)
    matrix(x) = pyconvert(Matrix{eltype(A)}, x)
    return (matrix(out.left), matrix(out.right)), ((L̄, R̄),) -> (matrix(back((L̄, R̄, nothing))),)
end

function check(what, found, expected, tolerance)
    error = norm(found - expected) / norm(expected)
    println(rpad(what, 48), "relative error ", round(error; sigdigits = 2))
    return error < tolerance
end

Random.seed!(1)
isometry(m, n) = Matrix(qr(randn(ComplexF64, m, n)).Q)
A = isometry(6, 4) * Diagonal([2, 2, 1, 0.5]) * isometry(4, 4)
W, dA = randn(ComplexF64, 6, 4), randn(ComplexF64, 6, 4)

# A loss of the best approximation of rank 2, by Julia's own SVD.
function loss(A)
    U, S, V = svd(A)
    return real(dot(W, U[:, 1:2] * Diagonal(S[1:2]) * V[:, 1:2]'))
end
slope = (loss(A + 1e-5 * dA) - loss(A - 1e-5 * dA)) / 2e-5

(L, R), back = split_with_pullback(A, 2)
(Ā,) = back((W * R', L' * W))

part = view(A, 1:2:5, :)'
q, r = (pyconvert(Matrix{ComplexF64}, x) for x in pf.qr_compact(part))

passed = [
    check("QR of the adjoint of a view", q * r, part, 1e-14),
    check("loss of a split with two equal values", real(dot(W, L * R)), loss(A), 1e-13),
    check("its gradient, against finite differences", real(dot(Ā, dA)), slope, 1e-8),
]
exit(all(passed) ? 0 : 1)
