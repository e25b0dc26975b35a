struct Eigh <: Spectral end

algorithms(::Eigh) = (:auto, :syevd)
graded(::Eigh) = 1
bond_axes(::Eigh) = (1, 2)

function spectrum(::Eigh, A::Matrix{T}, ::Options) where {T}
    checksquare(A) == 0 && return real(T)[]
    return LAPACK.syevd!('N', 'L', hermitian_part(A))::Vector{real(T)}
end

function factor(::Eigh, A::Matrix{T}, options::Options) where {T}
    checksquare(A) == 0 && return real(T)[], A
    w, V = LAPACK.syevd!('V', 'L', hermitian_part(A))::Tuple{Vector{real(T)},Matrix{T}}
    options.fixgauge && fix_phases!(V)
    return w, V
end

function pull(::Eigh, ::Matrix, (w, V), (w̄, V̄), cut::Cut, fixgauge::Bool, checks::Checks)
    fixgauge && unfix_phases!(V̄, V, torques(V, V̄))
    resolution, exempt = Resolution(checks.tol, largest(w)), zeros(Bool, length(w))
    K = coordinates(V, V̄)
    H̄ = hermitian_cotangent(K, w, w̄, exempt, resolution, cut, fixgauge, checks)
    check_near_ties!(checks, K, w, H̄, 0.0, resolution, cut)
    return hermitian_part((V * H̄) * V')
end
