dense(A::AbstractMatrix) = Matrix{lapack_type(eltype(A))}(A)

field_names(::QR) = (:Q, :R)
field_names(::SVD) = (:U, :S, :Vh)
field_names(::Union{Eigh,Eig}) = (:w, :V)

# Each form returns its result, and the map from that result's cotangent to `Ā` and the findings.

function whole_form(kind::Kind, A::Matrix, options::Options)
    factors = factorization(kind, A, options)
    function back(bars)
        given = one_each(bars, field_names(kind))
        return gradient(kind, A, factors, given, nothing, nothing, options)
    end
    return NamedTuple{field_names(kind)}(map(copy, factors)), back
end

function values_form(kind::Spectral, A::Matrix, options::Options)
    return values_alone(kind, A, options), bar -> values_gradient(kind, A, bar, options)
end

function values_gradient(kind::Spectral, A::Matrix, @nospecialize(bar), options::Options)
    bars = Any[i == graded(kind) ? bar : nothing for i in eachindex(bond_axes(kind))]
    return gradient(kind, A, factorization(kind, A, options), bars, nothing, nothing, options)
end

function truncated_form(kind::Spectral, A::Matrix, options::Options, trunc)
    factors, names = factorization(kind, A, options), (field_names(kind)..., :info)
    parts, kept, lost = truncation(kind, factors, strategy(trunc), options)
    function back(bars)
        given = one_each(bars, names)
        info = pop!(given)
        if !(isnothing(info) || info isa NamedTuple{(:error,)})
            throw(ArgumentError("the cotangent of info must be nothing or (; error), got $info"))
        end
        error_bar = isnothing(info) ? nothing : Float64(real(info.error))
        return gradient(kind, A, factors, given, kept, error_bar, options)
    end
    return NamedTuple{names}((parts..., (rank = length(kept), error = lost))), back
end

"A cotangent for each of `names`, from a tuple of all of them or a named tuple of some."
function one_each(@nospecialize(bars), names)
    bars isa NamedTuple && keys(bars) ⊆ names && return Any[get(bars, n, nothing) for n in names]
    bars isa Tuple && length(bars) == length(names) && return collect(Any, bars)
    throw(ArgumentError("expected a cotangent, or nothing, for each of $names"))
end

function evaluate(f, A::AbstractMatrix, args...; options...)
    form, kind = form_of(f)
    return form(kind, dense(A), Options(; options...), args...)
end

"""
    pullback(f, A, args...; options...) -> (result, back)

`result = f(A, args...; options...)` for one of this package's factorizations, and the function from
its cotangents to `Ā`, with `dL = real(dot(Ā, dA))`.

The cotangents are a tuple that mirrors the result, with `nothing` for what is unused, or a named
tuple of those that are used. That of `info` is `(; error = ē)`. `back` logs a warning if the loss
depends on something that `A` does not determine.

    _, back = pullback(svd_compact, [2.0 0.0; 0.0 -1.0])
    back((; S = ones(2))) == [1 0; 0 -1]

Every factorization takes the options `alg`, `fixgauge`, `gauge_tol` (0 turns the checks off),
`degeneracy_tol`, `rank_tol` and `broadening`.
"""
function pullback(f, A::AbstractMatrix, args...; options...)
    result, checked_back = evaluate(f, A, args...; options...)
    function back(bars)
        Ā, found = checked_back(bars)
        warn(nameof(f), found)
        return Ā
    end
    return result, back
end

"""
    qr_compact(A; options...) -> (; Q, R)

`A = Q * R`, with `k = min(m, n)` orthonormal columns in `Q`, and a real, non-negative diagonal in
the upper triangular `k × n` matrix `R`.

    qr_compact([3.0; -4.0;;]).R ≈ [5.0;;]
"""
qr_compact(A; options...) = first(evaluate(qr_compact, A; options...))

"""
    svd_compact(A; options...) -> (; U, S, Vh)

`A = U * Diagonal(S) * Vh`, with `min(m, n)` descending values. The largest entry of each column of
`U` is real and positive, unless `fixgauge = false`.

    svd_compact([0 -2; 1 0]).S == [2, 1]
"""
svd_compact(A; options...) = first(evaluate(svd_compact, A; options...))

"""
    svd_vals(A; options...)

The `min(m, n)` singular values, descending.

    svd_vals([1 0; 0 -3]) == [3, 1]
"""
svd_vals(A; options...) = first(evaluate(svd_vals, A; options...))

"""
    svd_trunc(A, trunc; options...) -> (; U, S, Vh, info)

The `info.rank` triplets of [`svd_compact`](@ref) that `trunc`, a strategy or a rank, keeps.
`info.error` is the 2-norm of the discarded values.

    svd_trunc(Diagonal([1, 4, 2]), 2).info == (rank = 2, error = 1)
"""
svd_trunc(A, trunc; options...) = first(evaluate(svd_trunc, A, trunc; options...))

"""
    eigh_full(A; options...) -> (; w, V)

The ascending eigenvalues and the eigenvectors of `(A + A') / 2`. The largest entry of each column of
`V` is real and positive, unless `fixgauge = false`.

    eigh_full([2 0; 0 -3]).w == [-3, 2]
"""
eigh_full(A; options...) = first(evaluate(eigh_full, A; options...))

"""
    eigh_vals(A; options...)

The eigenvalues of `(A + A') / 2`, ascending.

    eigh_vals([2 0; 0 -3]) == [-3, 2]
"""
eigh_vals(A; options...) = first(evaluate(eigh_vals, A; options...))

"""
    eigh_trunc(A, trunc; options...) -> (; w, V, info)

The pairs of [`eigh_full`](@ref) that `trunc` keeps, descending in magnitude unless it names another
end. `info` is as in [`svd_trunc`](@ref).

    eigh_trunc(Diagonal([1, -4, 2]), 2).w == [-4, 2]
"""
eigh_trunc(A, trunc; options...) = first(evaluate(eigh_trunc, A, trunc; options...))

"""
    eig_full(A; options...) -> (; w, V)

Complex eigenvalues and right eigenvectors. `w` descends in magnitude; ties go to the larger real
part, then the larger imaginary part. Each column of `V` has norm 1, and its largest entry is real
and positive, unless `fixgauge = false`.

    eig_full([0 -1; 1 0]).w == [im, -im]
"""
eig_full(A; options...) = first(evaluate(eig_full, A; options...))

"""
    eig_vals(A; options...)

The complex eigenvalues, in the order of [`eig_full`](@ref).

    eig_vals([1 5; 0 -2]) == [-2, 1]
"""
eig_vals(A; options...) = first(evaluate(eig_vals, A; options...))

"""
    eig_trunc(A, trunc; options...) -> (; w, V, info)

The pairs of [`eig_full`](@ref) that `trunc` keeps, with `info` as in [`svd_trunc`](@ref). The
pullback of simple pairs is exact even if discarded ones are defective.

    eig_trunc([1 5; 0 -2], 1).w == [-2]
"""
eig_trunc(A, trunc; options...) = first(evaluate(eig_trunc, A, trunc; options...))

form_of(::typeof(qr_compact)) = whole_form, QR()
form_of(::typeof(svd_compact)) = whole_form, SVD()
form_of(::typeof(svd_vals)) = values_form, SVD()
form_of(::typeof(svd_trunc)) = truncated_form, SVD()
form_of(::typeof(eigh_full)) = whole_form, Eigh()
form_of(::typeof(eigh_vals)) = values_form, Eigh()
form_of(::typeof(eigh_trunc)) = truncated_form, Eigh()
form_of(::typeof(eig_full)) = whole_form, Eig()
form_of(::typeof(eig_vals)) = values_form, Eig()
form_of(::typeof(eig_trunc)) = truncated_form, Eig()
form_of(f) = throw(ArgumentError("expected one of PyFactor's factorizations, got $f"))
