@testset "$E" for E in TYPES
    store, B = randn(E, 8, 8) + 6I, randn(E, 8, 8)
    before = copy(store), copy(B)
    for T in Any[view(store, 1:4, 1:4), view(store, 1:2:8, 1:2:8), view(store, 4:-1:1, 4:-1:1)'],
        side in (:left, :right), lower in (false, true), adjoint in (false, true)

        X = side === :left ? view(B, 2:5, 1:3) : view(B, 1:2:5, 2:5)
        triangle = lower ? tril(Matrix(T)) : triu(Matrix(T))
        op = adjoint ? copy(triangle') : triangle
        solution = solve_triangular(T, X; side, lower, adjoint)
        @test (side === :left ? op * solution : solution * op) ≈ Matrix(X)
    end
    @test (store, B) == before
end

@test size(solve_triangular(zeros(0, 0), zeros(0, 3))) == (0, 3)
@test_throws DimensionMismatch solve_triangular(ones(2, 2), ones(3, 2))
@test_throws "side" solve_triangular(ones(2, 2), ones(2, 2); side = :up)
