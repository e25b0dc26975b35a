@testset "$T $shape" for T in TYPES, shape in SHAPES
    A = randn(T, shape)
    before = copy(A)

    Q, R = qr_compact(A)
    @test Q * R ≈ A && Q' * Q ≈ I && istriu(R)
    @test isreal(diag(R)) && all(>(0), real(diag(R))) && eltype(R) == T

    for alg in (:auto, :gesvd)
        U, S, Vh = svd_compact(A; alg)
        @test U * diagm(S) * Vh ≈ A && U' * U ≈ I && Vh * Vh' ≈ I && is_pivoted(U)
        @test S ≈ svdvals(A) ≈ svd_vals(A; alg) && eltype(S) == real(T)
    end

    if shape[1] == shape[2]
        w, V = eigh_full(A)
        @test V * diagm(w) * V' ≈ (A + A') / 2 && is_pivoted(V)
        @test issorted(w) && w ≈ eigh_vals(A) && eltype(w) == real(T)

        w, V = eig_full(A)
        @test A * V ≈ V * diagm(w) && is_pivoted(V) && map(norm, eachcol(V)) ≈ ones(5)
        @test issorted(abs.(w); rev = true) && w ≈ eig_vals(A) && eltype(w) == complex(T)
    end
    @test A == before
end

@testset "ties go to the larger real part, then the larger imaginary part" begin
    B = isometry(Float64, 4, 4)
    @test eig_vals(B * [0 -1 0 0; 1 0 0 0; 0 0 -1 0; 0 0 0 1] * B') ≈ [1, im, -im, -1]
    @test eigh_trunc(with_eigenvalues(Float64, [-2.0, 1.0, 2.0]), 2).w ≈ [2, -2]
    @test eigh_full([0 1; 1 0]).V ≈ [1 1; -1 1] / sqrt(2)
end

@testset "a chain of ties does not undo the order of a dense spectrum" begin
    w = [(-1)^i * (1 - i * 1e-8) for i in 1:200]
    sorted = abs.(eigh_trunc(diagm(w), notrunc()).w)
    @test maximum(sorted - accumulate(min, sorted)) < 2sqrt(eps())
end

@testset "subnormal pivots" begin
    Q, _ = qr_compact(ComplexF32[1 0; 0 3f-45 + 2f-45im])
    @test Q' * Q ≈ I
end

@testset "views, adjoints, integers and empty matrices" begin
    A = randn(ComplexF64, 6, 6)
    @test svd_vals(view(A, 1:2:5, :)') ≈ svdvals(A[1:2:5, :])
    @test qr_compact([3; -4;;]).R ≈ [5.0;;]
    @test map(size, Tuple(svd_compact(zeros(3, 0)))) == ((3, 0), (0,), (0, 0))
    @test map(size, Tuple(qr_compact(zeros(0, 3)))) == ((0, 0), (0, 3))
    @test isempty(eigh_full(zeros(0, 0)).w) && isempty(eig_trunc(zeros(0, 0), 2).w)
    @test size(last(pullback(svd_vals, zeros(0, 3)))(Float64[])) == (0, 3)
end

@testset "bad input" begin
    @test_throws "NaN or Inf" svd_compact([1.0 Inf; 0.0 1.0])
    @test_throws "Float16" svd_compact(ones(Float16, 2, 2))
    @test_throws DimensionMismatch eigh_full(ones(2, 3))
    @test_throws DimensionMismatch eig_vals(ones(2, 3))
    @test_throws "alg must be" qr_compact(ones(2, 2); alg = :gesdd)
    @test_throws "rank_tol" svd_vals(ones(2, 2); rank_tol = -1)
    @test_throws "PyFactor's factorizations" pullback(sum, ones(2, 2))
    _, back = pullback(svd_trunc, ones(2, 2), 1)
    @test_throws DimensionMismatch back((; S = ones(2)))
    @test_throws "for each of" back((; s = ones(1)))
    @test_throws "cotangent of info" back((; info = 1.0))
end
