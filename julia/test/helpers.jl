const TYPES = (Float32, Float64, ComplexF32, ComplexF64)
const SHAPES = ((6, 4), (5, 5), (3, 7))

isometry(T, m, k) = Matrix(qr(randn(T, m, k)).Q)

with_singular_values(T, (m, n), s) = isometry(T, m, length(s)) * diagm(s) * isometry(T, n, length(s))'

function with_eigenvalues(T, w)
    V = isometry(T, length(w), length(w))
    return V * diagm(w) * V'
end

"The differentiable arrays of a result."
arrays(x::Array) = Any[x]
arrays(result::NamedTuple) = Any[x isa NamedTuple ? [x.error] : x for x in result]

"Cotangents as `back` takes them, from one array or `nothing` for each of `arrays(result)`."
mirror(::Array, bars) = only(bars)
function mirror(result::NamedTuple, bars)
    as_info(bar) = isnothing(bar) ? nothing : (; error = only(bar))
    return Tuple(x isa NamedTuple ? as_info(bar) : bar for (x, bar) in zip(result, bars))
end

"The slope of `loss` along `dA`, by central differences of fourth order."
function slope(@nospecialize(loss), A, dA; h = 1e-4)
    at(t) = loss(A + t * h * dA)::Float64
    return (8 * (at(1) - at(-1)) - (at(2) - at(-2))) / 12h
end

"Compare a gradient `Ā`, computed in type `T`, with differences."
function test_slope(T, Ā, @nospecialize(loss), A, dA)
    allowed = (real(T) == Float64 ? 1e-9 : 1e-4) * norm(Ā) * norm(dA)
    @test eltype(Ā) == T && abs(real(dot(Ā, dA)) - slope(loss, A, dA)) <= allowed
end

"The problems that `back` warns of."
function problems(@nospecialize(back), @nospecialize(bars))
    logs, _ = Test.collect_test_logs(() -> back(bars))
    return sort!(Symbol[log.kwargs[:problem] for log in logs])
end

is_pivoted(V) = all(v -> (x = argmax(abs, v); isreal(x) && real(x) > 0), eachcol(V))
