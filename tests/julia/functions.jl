# What the tests hand to pyfactor.julia.function.

using LinearAlgebra

twice(X) = 2X, Ȳ -> (2Ȳ,)

"Not holomorphic, and of arrays that are not square, so a missed conjugate or transpose shows."
gram(A, B) = A' * B, C̄ -> (B * C̄', A * C̄)

"Entry `i, j, k` grows by `100i + 10j + k`."
label(X) = X + [100i + 10j + k for i in axes(X, 1), j in axes(X, 2), k in axes(X, 3)], Ȳ -> (Ȳ,)

"A number and an integer among the arguments, and among the outputs."
function power(x, scale, n; offset = 0)
    back((ȳ, s̄, _)) = scale * n * x .^ (n - 1) .* ȳ .+ s̄, dot(x .^ n, ȳ), nothing
    return (y = scale * x .^ n .+ offset, total = sum(x), top = argmax(x)), back
end

"The types by which ChainRulesCore's pullbacks say zero, and later."
module Rules
abstract type AbstractZero end
abstract type AbstractThunk end
struct NoTangent <: AbstractZero end
struct Thunk <: AbstractThunk
    f::Function
end
unthunk(x::Thunk) = x.f()
triple_first(x, y) = 3x, z̄ -> (NoTangent(), Thunk(() -> 3z̄), NoTangent())
end

"`3x + 5y`, with a pullback that returns the named `entries`."
function returning(x, y; entries)
    function back(z̄)
        known = (
            dx = 3z̄, dy = 5sum(z̄), thunk = Rules.Thunk(() -> 3z̄), none = nothing, int0 = 0,
            float0 = 0.0, zeros = zero(x), no_tangent = Rules.NoTangent(), fields = (; w = 1.0),
        )
        return Tuple(known[Symbol(entry)] for entry in split(entries))
    end
    return 3x .+ 5y, back
end

overwrite(X) = (X .*= 2), Ȳ -> (Ȳ .*= 2,)
random_multiple(X) = (r = rand(); (r * X, Ȳ -> (r * Ȳ,)))
code_units(x; text) = collect(Int32, codeunits(text)), nothing

const CALLS = Ref(0)
drifting(X) = X .+ (CALLS[] += 1), Ȳ -> (Ȳ,)
no_pullback(X) = X
forward_only(X) = X, nothing
bare_gradient(X) = X, identity
short_gradient(X) = X, Ȳ -> (Ȳ[2:end],)
trailing_nothing(X) = X, Ȳ -> (Ȳ, nothing)
made_complex(X) = im * X, nothing

failing(X; text) = error(text)
failing_pullback(X; text) = X, _ -> error(text)
bottomless(X) = (bottomless(X)[1] + X, nothing)

collecting(X; full = false) = (GC.gc(full); (2X, Ȳ -> (GC.gc(full); (2Ȳ,))))
with_tasks(X) = sum(fetch, [Threads.@spawn((GC.gc(false); X)) for _ in 1:2]), Ȳ -> (2Ȳ,)
process_id(_) = getpid(), nothing
child_status(_) = run(`true`).exitcode, nothing
live_bytes(_) = (GC.gc(); GC.gc(); (Base.gc_live_bytes(), nothing))

"Create `file`, and be busy until it is removed."
function busy(X; file)
    write(file, "")
    while isfile(file)
        Libc.systemsleep(0.01)
    end
    return twice(X)
end

"Warns in both directions, the pullback from a task."
function grumbling(X; fail = false)
    @info "only news"
    @warn "λ is off by $(sum(X))" size = length(X) maxlog = 1
    fail && error("gave up")
    return 2X, Ȳ -> (wait(Threads.@spawn @error "on the way back"); (2Ȳ,))
end

"More warnings than a reply holds, each too long, in other words, and from one line."
chatty(X) = (foreach(letter -> (@warn letter^5000), 'α':'μ'); twice(X))
