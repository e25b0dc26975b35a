"The LAPACK type in which numbers of type `T` are factored."
lapack_type(::Type{T}) where {T<:BlasFloat} = T
lapack_type(::Type{<:Union{Integer,Rational}}) = Float64
lapack_type(::Type{<:Complex{<:Union{Integer,Rational}}}) = ComplexF64
function lapack_type(T::Type)
    throw(ArgumentError("expected Float32, Float64, ComplexF32 or ComplexF64 entries, got $T"))
end

largest(x) = maximum(abs, x; init = zero(real(eltype(x))))

"The largest real or imaginary part. Unlike a modulus, it cannot overflow."
function largest_part(A::Array{T}) where {T}
    top = zero(real(T))
    for x in A
        top = max(top, abs(real(x)), abs(imag(x)))
    end
    return top
end

"A power of 4 near the largest entry. Dividing by it is exact, and keeps squares in range."
function magnitude(A::Matrix{T}) where {T}
    top, R = largest_part(A), real(T)
    top > 0 || return one(R)
    return ldexp(one(R), 2 * fld(exponent(clamp(top, 16floatmin(R), floatmax(R) / 16)), 2))
end

hermitian_part(A::Matrix) = (A + copy(A')) / 2
antihermitian_part(A::Matrix) = (A - copy(A')) / 2

"Entry `i, j` of the anti-Hermitian part of `K`."
skew(K, i, j) = (K[i, j] - conj(K[j, i])) / 2

"`basis' * X`, without the product for a cotangent that is absent."
function coordinates(basis::Matrix{T}, X::Matrix{T}) where {T}
    return iszero(X) ? zeros(T, size(basis, 2), size(X, 2)) : basis' * X
end

column(X, j) = view(X, :, j)
