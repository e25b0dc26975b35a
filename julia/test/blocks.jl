"The slope of `dot(W, left * right)` against differences, in type `T`."
function test_split(T, A, trunc, powers)
    @nospecialize trunc
    W, dA = randn(eltype(A), size(A)), randn(eltype(A), size(A))
    (left, right, _), back = pullback(svd_split, Matrix{T}(A), trunc, powers)
    Ā = @test_logs back((W * right', left' * W, (; error = 0.5)))
    loss(X) = (F = svd_split(X, trunc, powers); real(dot(W, F.left * F.right)) + F.info.error / 2)
    test_slope(T, Ā, loss, A, dA)
end

function test_subspace(T, A, trunc)
    @nospecialize trunc
    W, Z, dA = (randn(eltype(A), size(A)) for _ in 1:3)
    (P, B, _), back = pullback(eigh_subspace, Matrix{T}(A), trunc)
    Ā = @test_logs back(((W + W') * P * B + (Z + Z') * P, P' * W * P, (; error = 0.5)))
    function loss(X)
        F = eigh_subspace(X, trunc)
        return real(dot(W, F.P * F.B * F.P') + dot(Z, F.P * F.P')) + F.info.error / 2
    end
    test_slope(T, Ā, loss, A, dA)
end

@testset "repeated values on both sides of the cut, $T" for T in (Float32, ComplexF64)
    D = promote_type(T, Float64)
    for shape in ((7, 5), (5, 6)), p in PyFactor.POWERS, q in PyFactor.POWERS
        test_split(T, with_singular_values(D, shape, [3.0, 2.0, 2.0, 1.0, 1.0]), 3, (p, q))
    end
    A = with_singular_values(D, (5, 5), [3.0, 3.0, 2.0, 1.0, 1.0])
    test_split(T, A, truncrank(3; which = :smallest), (1.0, 0.0))
    H = with_eigenvalues(D, [-3.0, 2.0, 2.0, 0.5, 0.5])
    foreach(trunc -> test_subspace(T, H, trunc), Any[3, truncrank(3; which = :smallest)])
end

@testset "the factors" begin
    left, right, info = svd_split([0 4; 9 0; 0 0], 1, (-0.5, 1))
    @test left ≈ [0; 1 / 3; 0;;] && right ≈ [9 0] && info == (rank = 1, error = 4, values = [9])
    @test svd_split([2 0; 0 0], 2, (-1, 0)).left == [0.5 0; 0 0]
    P, B, info = eigh_subspace(Diagonal([1, -4, 2]), 2)
    @test P == [0 0; 1 0; 0 1] && B == [-4 0; 0 2] && info.values == [-4, 2]
    @test_throws "powers must be a pair" svd_split([1 0; 0 1], 1, (2, 0))
    @test_throws "(; error, values)" last(pullback(svd_split, [1 0; 0 1], 2))((; info = (; S = 1)))
end

@testset "$f" for f in (svd_split, eigh_subspace)
    A = with_eigenvalues(ComplexF64, [3.0, 2.0, 2.0, 1.0])
    _, back = pullback(f, A, 3)
    of_values(values) = (; info = (; values))
    # Half the sum of the squares of the kept values has the truncated matrix for its gradient.
    P, B, _ = eigh_subspace(A, 3)
    @test (@test_logs back(of_values([3.0, 2.0, 2.0]))) ≈ P * B * P'
    @test problems(back, of_values([3.0, 2.0, 1.0])) == [:cluster_values]
    @test problems(back, (randn(4, 3), nothing, nothing)) == [:bond_basis]
    @test problems(last(pullback(f, A, 2)), of_values([1.0, 1.0])) == [:cut]
end

@testset "a kept zero" begin
    _, back = pullback(svd_split, [2 0; 0 0], 2)
    @test problems(back, (left = zeros(2, 2),)) == [:null_power]
    @test problems(back, (; info = (; values = [1, 1]))) == [:null_values]
    @test problems(back, (; info = (; values = [1, 0]))) == []
end
