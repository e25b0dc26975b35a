"""
    solve_triangular(T, B; side = :left, lower = false, adjoint = false)

`X` with `op(T) * X == B`, or `X * op(T) == B` for `side = :right`, where `op(T)` is `T'` if
`adjoint` and `T` otherwise. Only the upper triangle of `T` is read, or the `lower` one. Views and
adjoints are fine, and neither argument is changed.

    solve_triangular(view([2.0 1.0 9.0; 0.0 4.0 9.0], :, 1:2), [4.0; 8.0;;]) == [1.0; 2.0;;]
"""
function solve_triangular(
    T::AbstractMatrix, B::AbstractMatrix; side::Symbol = :left, lower = false, adjoint = false
)
    side in (:left, :right) || throw(ArgumentError("side must be :left or :right, got :$side"))
    if checksquare(T) != size(B, side === :left ? 1 : 2)
        throw(DimensionMismatch("T of size $(size(T)) does not fit the $side of B, $(size(B))"))
    end
    E = lapack_type(promote_type(eltype(T), eltype(B)))
    X = Matrix{E}(B)
    isempty(X) && return X
    in_place = T isa StridedMatrix{E} && stride(T, 1) == 1 && stride(T, 2) >= size(T, 1)
    flags = side === :left ? 'L' : 'R', lower ? 'L' : 'U', adjoint ? 'C' : 'N', 'N'
    return BLAS.trsm!(flags..., one(E), in_place ? T : Matrix{E}(T), X)
end
