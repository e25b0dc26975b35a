"`eigh_subspace`: an isometry `P` onto the kept eigenspace, and `B = PᴴA P`."
struct Subspace <: BlockForm
    which::Symbol
end

underlying(::Subspace) = Eigh()
bond_axes(::Subspace) = (2, BOTH_AXES)
degrees(::Subspace) = (0.0, 1.0)

arranged(::Subspace, (w, V), ::Resolution) = V, Matrix{eltype(V)}(Diagonal(w))

#=
A unitary on the bond turns P and B together, so we may choose the derivative with PᴴdP = 0. Then
dA P + A dP = dP B + P dB says that dB = PᴴdA P, and so M̄ is the Hermitian part of B̄.

Along P → P G, B → GᴴB G, the slope of the loss is the anti-Hermitian part of PᴴP̄ + B M̄ - M̄ B.
=#
function pull_block(
    form::Subspace, A::Matrix, (w, V), bars, kept, resolution::Resolution, cut::Cut, checks::Checks
)
    P̄, B̄ = bars
    P, λ, M̄ = V[:, kept], w[kept], hermitian_part(B̄)
    torque = antihermitian_part(coordinates(P, P̄) + M̄ .* (λ .- λ'))
    flag_turning!(checks, :bond_basis, torque, norm(P̄) + resolution.top * norm(M̄))

    # Zeros that fill up a rank are padding. At another end, zero is a value like any other.
    padding = Bool[form.which === :largest_magnitude && negligible(resolution, x) for x in λ]
    w̄ = take_values!(M̄, w, kept, padding, resolution, cut, checks)
    Ā = pull(Eigh(), A, (w, V), (w̄, embedded(V, P̄, 2, kept)), cut, false, checks)
    return Ā + hermitian_part((P * M̄) * P')
end
