# Runs each operation while the package is precompiled, so that a fresh process need not compile it.
# The block forms are left out: they would lengthen everybody's first start by half.

function rehearse(kind::String, T::Type)
    A, options = T[3 1; 1 2], Any["auto", true, nothing, nothing, nothing, 0.0]
    factors = collect(Any, PyFactor.factorization(KINDS[kind], A, options_of(options)))
    forward(form, outputs, trunc) = factor_operation(kind, form, options, trunc)(Any[A], outputs)
    function backward(form, inputs...)
        problems = Any[String(problem) for problem in keys(PyFactor.PROBLEMS)]
        outputs = Any[zero(A), zeros(Float32, length(problems))]
        return factor_pullback_operation(kind, form, options, problems)(Any[A, inputs...], outputs)
    end
    forward("whole", factors, nothing)
    backward("whole", factors..., factors...)
    if kind != "qr"
        values, lost, kept = factors[PyFactor.graded(KINDS[kind])], zeros(real(T)), Int32[1, 2]
        trunc = Any["and", Any["rank", 2, "largest_magnitude", nothing], Any["tol", 0.0, 0.0]]
        forward("values", Any[values], nothing)
        backward("values", values)
        forward("truncated", Any[deepcopy(factors)..., lost, kept, factors...], trunc)
        backward("truncated", kept, factors..., factors..., lost)
    end
    foreach(N -> precompile(wrap, (Type{T}, Ptr{UInt8}, Dims{N}, Int)), 0:2)
end

if ccall(:jl_generating_output, Cint, ()) == 1
    foreach(kind -> foreach(T -> rehearse(kind, T), (Float64, ComplexF64)), keys(KINDS))
    precompile(handle, (Ptr{UInt8},))
    precompile(carry_out, (Ptr{UInt8},))
    precompile(serve, (Int, Int, Int))
end
