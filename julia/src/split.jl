const POWERS = (0.0, 0.5, -0.5, 1.0, -1.0)

"`svd_split`: `left = U Sᵖ` and `right = Sᵠ Vᴴ`, and then the block `S`."
struct Split <: BlockForm
    which::Symbol
    p::Float64
    q::Float64
end

function Split(which::Symbol, powers)
    if !(powers isa Union{Tuple,AbstractVector} && length(powers) == 2 && all(in(POWERS), powers))
        throw(ArgumentError("powers must be a pair from $POWERS, got $(repr(powers))"))
    end
    return Split(which, powers...)
end

underlying(::Split) = SVD()
bond_axes(::Split) = (2, 1, BOTH_AXES)
degrees(form::Split) = (form.p, form.q, 1.0)

"Whether one factor has all of `S`, and the other is an isometry."
is_absorbed(form::Split) = minmax(form.p, form.q) == (0, 1)

function arranged(form::Split, (U, S, Vh), resolution::Resolution)
    left, right = (raised(S, p, resolution) for p in (form.p, form.q))
    return U .* left', right .* Vh, Matrix{eltype(U)}(Diagonal(S))
end

"""
`(xᵖ - yᵖ) / (x - y)`, written without the difference. When `S` moves by `dS`, entry `i, j` of `Sᵖ`
moves by `dS[i, j]` times this, for the values `i` and `j`. It is 0 where a zero makes it infinite.
"""
function power_slope(p::Float64, x::R, y::R, resolution::Resolution)::R where {R}
    p in (0, 1) && return p
    zeros = negligible(resolution, x) + negligible(resolution, y)
    zeros >= (p < 0 ? 1 : 2) && return 0
    p == -1 && return -inv(x * y)
    return inv(sqrt(x) + sqrt(y)) * (p > 0 ? 1 : -inv(sqrt(x * y)))
end

#=
Inside the kept spaces let dU = U Ωᵤ and dV = V Ωᵥ, so that M = UᴴdA V = Ωᵤ S + dS - S Ωᵥ. With dS
Hermitian and not just diagonal, this fixes only Ω = Ωᵤ - Ωᵥ. Turning both sides alike is the gauge,
so any share c of Ω may go to the left:

    S Ω + Ω S = M - Mᴴ,    Ωᵤ = c Ω,    Ωᵥ = (c - 1) Ω,    dS = herm M + (½ - c)(Ω S - S Ω).

Let a = Uᴴ left̄ and b = Vᴴ right̄ᴴ, and let Dₚ hold the slopes of the power p. The adjoint is

    S̄ = herm(block̄ + Dₚ ∘ a + D_q ∘ b),    Ω̄ = c a Sᵖ + (c - 1) b Sᵠ + (½ - c)(S̄ S - S S̄),
    M̄ᵢⱼ = S̄ᵢⱼ + (Ω̄ - Ω̄ᴴ)ᵢⱼ / (sᵢ + sⱼ).

We take c = ½, but c = p if S is absorbed. For the powers (1, 0), left then moves by U M and right not
at all, so a reaches M̄ with no division, and zero values do no harm. For (0, 1), so does bᴴ.
=#
function kept_cotangent(form::Split, s, a::Matrix{T}, b, block_bar, resolution::Resolution) where {T}
    slopes(p) = real(T)[power_slope(p, x, y, resolution) for x in s, y in s]
    if is_absorbed(form)
        S̄ = hermitian_part(block_bar)
        Ω̄ = S̄ .* (s' .- s) .* real(T)(0.5 - form.p)
        M̄ = S̄ + (form.p == 1 ? a : copy(b'))
    else
        M̄ = hermitian_part(block_bar + slopes(form.p) .* a + slopes(form.q) .* b)
        Ω̄ = (a .* raised(s, form.p, resolution)' - b .* raised(s, form.q, resolution)') / 2
    end
    for j in eachindex(s), i in eachindex(s)
        negligible(resolution, max(s[i], s[j])) && continue
        M̄[i, j] += 2skew(Ω̄, i, j) / (s[i] + s[j])
    end
    return M̄
end

function pull_block(
    form::Split, A::Matrix, (U, S, Vh), bars, kept, resolution::Resolution, cut::Cut, checks::Checks
)
    L̄, R̄, block_bar = bars
    Uₖ, s, Vhₖ = U[:, kept], S[kept], Vh[kept, :]
    sᵖ, sᵠ = raised(s, form.p, resolution), raised(s, form.q, resolution)
    a, b = coordinates(Uₖ, L̄), Vhₖ * R̄'
    M̄ = kept_cotangent(form, s, a, b, block_bar, resolution)

    # The slope of the loss along left → left G, right → Gᴴ right.
    torque = antihermitian_part(sᵖ .* a + sᵠ .* b)
    flag_turning!(checks, :bond_basis, torque, largest(sᵖ) * norm(L̄) + largest(sᵠ) * norm(R̄))
    null = Bool[negligible(resolution, x) for x in s]
    checks.uses_vectors && any(null) && check_zeros!(checks, form, size(A), a, b, M̄, null, cut)

    S̄ = take_values!(M̄, S, kept, null, resolution, cut, checks)
    whole = embedded(U, L̄ .* sᵖ', 2, kept), S̄, embedded(Vh, sᵠ .* R̄, 1, kept)
    Ā = pull(SVD(), A, (U, S, Vh), whole, cut, false, checks) + (Uₖ * M̄) * Vhₖ
    is_absorbed(form) && any(null) || return Ā

    # For the powers (1, 0), left = A V. Where s = 0, it still moves by the part of dA v that lies
    # in the discarded null space, which `pull` cannot see in left̄ S.
    others = findall(i -> cut.kept[i] || !negligible(resolution, S[i]), eachindex(S))
    beyond(basis, X) = X - basis * (basis' * X)
    form.p == 1 && return Ā + beyond(U[:, others], L̄[:, null]) * Vhₖ[null, :]
    return Ā + Uₖ[:, null] * beyond(copy(Vh[others, :]'), copy(R̄[null, :]'))'
end

"Check the kept values that are `null`, for a loss that uses the factors."
function check_zeros!(checks::Checks, form::Split, (m, n), a, b, M̄, null, cut::Cut)
    # The cotangents of `left * right` vanish with the roots, and would hide the loss.
    form.p in (0, 1) && form.q in (0, 1) || return record!(checks, :null_power, 1.0)
    isometries = form.p == form.q == 0
    # Zeros that only fill up a rank are padding, and get the derivative at fixed rank.
    padding = !isometries && form.which in (:largest_magnitude, :largest) && !all(cut.kept)
    # If S is absorbed on the longer side, the isometry spans the shorter one without it.
    spanned = is_absorbed(form) && (form.p == 1 ? n <= m : m <= n)
    padding || spanned || flag!(checks, :null_values, largest(M̄[null, null]))
    if isometries
        zeros = findall(null)
        flag!(checks, :null_vectors, maximum(looseness(a, b, i, j) for i in zeros, j in zeros))
    end
    return nothing
end
