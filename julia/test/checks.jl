found(bars, f, args...; options...) = problems(last(pullback(f, args...; options...)), bars)

repeated = with_eigenvalues(ComplexF64, [3.0, 2.0, 2.0, 1.0])
W = randn(ComplexF64, 4, 4)

@testset "$f" for (f, vectors) in ((svd_compact, :U), (eigh_full, :V), (eig_full, :V))
    bars = (; vectors => W)
    @test found(bars, f, repeated) == [:cluster_basis]
    @test found(bars, f, repeated; gauge_tol = 0) == []
    @test found(bars, f, W; fixgauge = false) == [:phase]
    @test found(bars, f, W) == []
end

@testset "$f" for f in (svd_vals, eigh_vals, eig_vals)
    @test found([1.0, 2.0, 3.0, 4.0], f, repeated) == [:cluster_values]
    @test found([1.0, 2.0, 2.0, 4.0], f, repeated) == []
end

@testset "$f" for f in (svd_trunc, eigh_trunc, eig_trunc)
    @test found((; info = (; error = 1.0)), f, repeated, 2) == [:cut]
    @test found((; info = (; error = 1.0)), f, repeated, 3) == []
end

deficient = with_singular_values(ComplexF64, (4, 3), [2.0, 1.0])
@test found((; U = W[:, 1:3]), svd_compact, deficient) == [:null_vectors]
@test found(ones(3), svd_vals, deficient) == [:null_values]
@test found((; U = W[:, 1:2]), svd_trunc, deficient, trunctol(rtol = 1e-10)) == []
@test found((; Q = W[:, 1:3]), qr_compact, deficient) == [:dependent_columns]
@test found((; R = ones(2, 3)), qr_compact, [1 1 0; 1 1+1e-12 1]) == [:rounding]
@test found([1.0, 0.0], eig_vals, [1 1; 0 1]) == [:defective]
@test found((; info = (; error = 1.0)), eig_trunc, [1 0 0; 0 0 1; 0 0 0], 1) == [:defective]
# The product of a left and a right null vector changes sign with either.
@test found((; U = [0 0; 0 1], Vh = [0 0; 0 1]), svd_compact, [1 0; 0 0]) == [:null_vectors]
# The span of two vectors turns slowly, however close their values; one of them turns fast.
tiny = with_eigenvalues(ComplexF64, [1, 3e-13, 1e-13, 0.5])
for (f, name, pair) in ((svd_compact, :U, [0, 0, 1, 1]), (eigh_full, :V, [1, 1, 0, 0]))
    bar(mask) = (; name => (W + W') * f(tiny)[name] * Diagonal(mask))
    @test found(bar(pair), f, tiny) == [:near_ties]
    @test found(bar(pair .* [1, 0, 1, 0]), f, tiny) == []
end
# Near an optimum the whole cotangent is rounding noise.
@test found((; U = 1e-15 * W), svd_compact, repeated) == []
