"Compare the pullback, in type `T`, with differences in double precision, for each output and all."
function test_pullback(@nospecialize(f), T, A, args...)
    @nospecialize args
    result, back = pullback(f, Matrix{T}(A), args...)
    weights = Any[randn(eltype(x), size(x)) for x in arrays(result)]
    dA = randn(eltype(A), size(A))
    for used in Any[eachindex(weights), eachindex(weights)...]
        loss(X) = sum(i -> real(dot(weights[i], arrays(f(X, args...))[i])), used)
        bars = mirror(result, Any[i in used ? w : nothing for (i, w) in enumerate(weights)])
        Ā = @test_logs back(bars)
        test_slope(T, Ā, loss, A, dA)
    end
end

@testset "$T" for T in TYPES
    D = promote_type(T, Float64)
    for shape in SHAPES
        A = with_singular_values(D, shape, collect(range(3, 1, minimum(shape))))
        foreach(f -> test_pullback(f, T, A), Any[qr_compact, svd_compact, svd_vals])
        test_pullback(svd_trunc, T, A, 2)
        test_pullback(svd_trunc, T, A, truncrank(1; which = :smallest))
    end
    A = with_eigenvalues(D, [-3.0, -1.0, 0.4, 2.0, 4.0]) + randn(D, 5, 5) / 20
    foreach(f -> test_pullback(f, T, A), Any[eigh_full, eigh_vals, eig_full, eig_vals])
    foreach(f -> test_pullback(f, T, A, 2), Any[eigh_trunc, eig_trunc])
    # A complex step would swap the order of a conjugate pair.
    T <: Real && test_pullback(eig_full, T, D[1 -2 0.3; 2 1.2 0.5; 0.1 0.4 -1])
end

@testset "a simple eigenpair beside a Jordan block" begin
    B = isometry(ComplexF64, 5, 5)
    J = diagm(0 => [3.0, -2.0, 0.5, 0.5, 0.5], 1 => [1.0, 1.0, 1.0, 1.0])
    for A in (complex(J), B * J * B')
        w̄, V̄, dA = randn(ComplexF64, 2), randn(ComplexF64, 5, 2), randn(ComplexF64, 5, 5)
        Ā = @test_logs last(pullback(eig_trunc, A, 2))((w̄, V̄, nothing))
        loss(X) = (F = eig_trunc(X, 2); real(dot(w̄, F.w) + dot(V̄, F.V)))
        @test real(dot(Ā, dA)) ≈ slope(loss, A, dA) rtol = 1e-8
    end
end

@testset "the columns before a dependent one" begin
    A, dA = randn(5, 3), randn(5, 3)
    A[:, 3] = A[:, 1]
    Q̄ = [randn(5, 2) zeros(5)]
    Ā = @test_logs last(pullback(qr_compact, A))((; Q = Q̄))
    @test dot(Ā, dA) ≈ slope(X -> dot(Q̄, qr_compact(X).Q), A, dA) rtol = 1e-8
end

@testset "a matrix scaled by $scale" for scale in (1e-200, 1e200)
    A, Ū = randn(4, 3), randn(4, 3)
    gradient(X) = last(pullback(svd_compact, X; broadening = 1e-3))((; U = Ū))
    @test gradient(scale * A) * scale ≈ gradient(A)
end

@testset "the pullback survives changes to the matrix and the result" begin
    A = randn(3, 3)
    result, back = pullback(svd_compact, A)
    expected = back((; S = ones(3)))
    foreach(x -> fill!(x, 0), (A, result...))
    @test back((; S = ones(3))) == expected
end
