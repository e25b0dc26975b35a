dense(A::AbstractMatrix) = Matrix{lapack_type(eltype(A))}(A)

field_names(::QR) = (:Q, :R)
field_names(::SVD) = (:U, :S, :Vh)
field_names(::Union{Eigh,Eig}) = (:w, :V)
field_names(::Split) = (:left, :right)
field_names(::Subspace) = (:P, :B)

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
        error_bar, _ = info_cotangents(pop!(given), (:error,))
        return gradient(kind, A, factors, given, kept, error_bar, options)
    end
    return NamedTuple{names}((parts..., (rank = length(kept), error = lost))), back
end

function split_form(::SVD, A::Matrix, options::Options, trunc, powers = (0.5, 0.5))
    return block_form(Split(leading_end(strategy(trunc)), powers), A, options, strategy(trunc))
end

function subspace_form(::Eigh, A::Matrix, options::Options, trunc)
    return block_form(Subspace(leading_end(strategy(trunc))), A, options, strategy(trunc))
end

function block_form(form::BlockForm, A::Matrix, options::Options, @nospecialize(trunc::Truncation))
    factors, names = factorization(form, A, options), (field_names(form)..., :info)
    parts, kept, lost = truncation(form, factors, trunc, options)
    values = spectrum_of(form, factors)[kept]
    function back(bars)
        given = one_each(bars, names)
        error_bar, values_bar = info_cotangents(pop!(given), (:error, :values))
        form isa Split && push!(given, nothing)  # Its block shows only as `info.values`.
        isnothing(values_bar) && return gradient(form, A, factors, given, kept, error_bar, options)
        λ̄ = embedded(values, values_bar, 1, nothing)
        given[end] = embedded(last(parts), given[end], BOTH_AXES, nothing) + Diagonal(λ̄)
        Ā, found = gradient(form, A, factors, given, kept, error_bar, options)
        of_values = check_values(values, λ̄, form isa Split, resolution_of(form, factors, options))
        return Ā, mergewith(max, found, of_values)
    end
    info = (rank = length(kept), error = lost, values = copy(values))
    return NamedTuple{names}((parts[1], parts[2], info)), back
end

"The cotangents of `info.error` and `info.values`, from a named tuple with some of the `names`."
function info_cotangents(@nospecialize(info), names)
    isnothing(info) && return nothing, nothing
    if !(info isa NamedTuple && keys(info) ⊆ names)
        expected = "nothing or (; $(join(names, ", ")))"
        throw(ArgumentError("the cotangent of info must be $expected, got $info"))
    end
    ē = get(info, :error, nothing)
    return isnothing(ē) ? nothing : Float64(real(ē)), get(info, :values, nothing)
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
tuple of those that are used. That of `info` is such a named tuple too, as in `(; error = ē)`. `back`
logs a warning if the loss depends on something that `A` does not determine.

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
    svd_split(A, trunc, powers = (0.5, 0.5); options...) -> (; left, right, info)

`left = U * Diagonal(S)^p`, which is `m × k`, and `right = Diagonal(S)^q * Vh`, which is `k × n`, for
the `k = info.rank` triplets of [`svd_trunc`](@ref). Each of the `powers` `(p, q)` is 0, ±0.5 or ±1,
and a negative power of a zero is 0. `info` also has the kept `values`.

There is no gauge. The pullback is exact, however the kept values repeat, for a loss that is
unchanged by `left → left * G`, `right → G' * right` with a unitary `G`, and warns of any other.

    (left, right, _), back = pullback(svd_split, [1 0; 0 1], 2)
    W = [1 2; 3 4]
    back((left = W * right', right = left' * W)) ≈ W  # The gradient of dot(W, left * right).
"""
function svd_split(A, trunc, powers = (0.5, 0.5); options...)
    return first(evaluate(svd_split, A, trunc, powers; options...))
end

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
    eigh_subspace(A, trunc; options...) -> (; P, B, info)

The `n × k` isometry `P` onto the eigenspace that [`eigh_trunc`](@ref) keeps, and the `k × k` matrix
`B = P' * A * P`. Use `B` as a full matrix: it is diagonal, but its derivative is not. `info` is as in
[`svd_split`](@ref).

There is no gauge. The pullback is exact, however the kept values repeat, for a loss that is
unchanged by `P → P * G`, `B → G' * B * G` with a unitary `G`, and warns of any other.

    P, B, _ = eigh_subspace(Diagonal([2, 1, 2]), 2)
    P * B * P' ≈ Diagonal([2, 0, 2])
"""
eigh_subspace(A, trunc; options...) = first(evaluate(eigh_subspace, A, trunc; options...))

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
form_of(::typeof(svd_split)) = split_form, SVD()
form_of(::typeof(eigh_full)) = whole_form, Eigh()
form_of(::typeof(eigh_vals)) = values_form, Eigh()
form_of(::typeof(eigh_trunc)) = truncated_form, Eigh()
form_of(::typeof(eigh_subspace)) = subspace_form, Eigh()
form_of(::typeof(eig_full)) = whole_form, Eig()
form_of(::typeof(eig_vals)) = values_form, Eig()
form_of(::typeof(eig_trunc)) = truncated_form, Eig()
form_of(f) = throw(ArgumentError("expected one of PyFactor's factorizations, got $f"))
