A = with_eigenvalues(Float64, [-5.0, 4.0, 2.0, 2.0, -1.0, 0.5])

@testset "$expected" for (trunc, expected) in Any[
    notrunc() => [-5, 4, 2, 2, -1, 0.5],
    2 => [-5, 4],
    0 => Float64[],
    99 => [-5, 4, 2, 2, -1, 0.5],
    truncrank(2; which = :smallest_magnitude) => [0.5, -1],
    truncrank(2; which = :largest) => [4, 2],
    truncrank(2; which = :smallest) => [-5, -1],
    truncrank(3; multiplet_tol = 1e-6) => [-5, 4],
    trunctol(atol = 1.5) => [-5, 4, 2, 2],
    trunctol(rtol = 0.5) => [-5, 4],
    truncerror(atol = 1.2) => [-5, 4, 2, 2],
    truncerror(atol = 1.2, p = 1) => [-5, 4, 2, 2, -1],
    truncerror(rtol = 0.5, p = Inf) => [-5, 4],
    truncfilter(<(0)) => [-5, -1],
    3 & trunctol(atol = 3) => [-5, 4],
    truncrank(1; which = :smallest_magnitude) | 1 => [0.5, -5],
]
    w, V, info = eigh_trunc(A, trunc)
    @test w ≈ expected && info.rank == length(expected)
    @test info.error ≈ norm(A - V * diagm(w) * V') atol = 1e-12
end

@test svd_trunc(A[:, 1:4], 2).info.error ≈ norm(svdvals(A[:, 1:4])[3:4])
@test eig_trunc([1 5; 0 -2], 1).w ≈ [-2]
@test_throws "negative" truncrank(-1)
@test_throws "which" truncrank(1; which = :middle)
@test_throws "atol" trunctol(atol = NaN)
@test_throws "positive" truncerror(p = 0)
