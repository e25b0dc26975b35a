# The Julia half of julia_from_jax.py: a function that returns `(outputs, pullback)`.

using LinearAlgebra

"The lowest eigenvalue and its vector, of a real symmetric `H` with a gap above it."
function ground_state(H)
    energies, states = eigen(Symmetric(H), 1:1)
    E, ψ = energies[1], states[:, 1]
    function pullback((Ē, ψ̄))
        # dE = ψᵀdH ψ, and (E - H) dψ = dH ψ orthogonally to ψ, where ψψᵀ changes nothing.
        response = (E * I - H + ψ * ψ') \ (ψ̄ - ψ * dot(ψ, ψ̄))
        return ((Ē * ψ + response) * ψ',)
    end
    return (E, ψ), pullback
end
