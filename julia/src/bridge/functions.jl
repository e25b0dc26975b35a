# pyfactor.julia.function: the user's own `f(arrays...) -> (outputs, pullback)`, or a plain function
# that has a ChainRules `rrule`.

"The module of each file or package that was loaded, by its name, time of change and project."
const MODULES = Dict{Tuple{String,Float64,Union{String,Nothing}},Module}()

"The object at a dotted `name`, in `file` or else in a package. The name is never evaluated."
function resolve(name::String, file, stamp::Float64, project)
    isnothing(project) || prefer!(project)
    path = map(String, split(name, '.'))
    load, source = isnothing(file) ? (required, popfirst!(path)) : (included, file)
    found = get!(() -> load(source, project), MODULES, (source, stamp, project))
    for part in path
        found = Base.invokelatest(getproperty, found, Symbol(part))
    end
    return found
end

function required(name::String, project)
    name == "Main" && return Main
    name == "Base" && return Base
    if !isnothing(project)
        check_versions(project, filter(package -> package.name == name, packages_of(project)))
    end
    return Base.require(Main, Symbol(name))
end

function included(file::String, project)
    isnothing(project) || check_versions(project, packages_for_file(project, file))
    # A `module` expression, unlike `Module()`, has its own `include` and `eval`.
    holder = Core.eval(Module(:PyFactorFiles), :(module UserFile end))
    Base.include(holder, file)
    return holder
end

constant(x) = x isa Vector{Any} ? Tuple(map(constant, x)) : x

"A copy that the user may change and keep. A 0-dimensional array becomes a number."
owned(x::Array) = ndims(x) == 0 ? x[] : copy(x)

"The user's function, with all that a call needs but the arrays."
struct Target
    f::Any
    name::String
    project::Union{String,Nothing}
    keywords::Vector{Pair{Symbol,Any}}
end

function Target(name::String, file, stamp, project, keywords)
    pairs = Pair{Symbol,Any}[Symbol(key) => constant(value) for (key, value) in keywords]
    return Target(resolve(name, file, stamp, project), name, project, pairs)
end

"What a call gave. `back` is the user's own, or `from_rule`."
struct Outcome
    outputs::Any
    back::Any
    from_rule::Bool
end

"The calls that are known to go through a rule, so that the function need not run beside it."
const PLAIN_CALLS = Set{Any}()

"Whether `result` is `(outputs, pullback)`. The pullback is `nothing` if there is to be no gradient."
function has_pullback(@nospecialize(result))
    result isa Tuple && length(result) == 2 || return false
    return result[2] isa Union{Function,Nothing} || !isempty(methods(result[2]))
end

function outcome_of(target::Target, arrays::Vector{Any})
    (; f, name, project, keywords) = target
    function call(@nospecialize(g), @nospecialize(leading...))
        # The pullback runs `f` again, and a random starting vector must come out the same.
        Random.seed!(Random.default_rng(), 0)
        return Base.invokelatest(g, leading..., Any[owned(x) for x in arrays]...; keywords...)
    end
    key = Any[objectid(f), project, map(typeof, arrays), map(first, keywords)]
    ruled = key in PLAIN_CALLS ? by_rule(f, call) : nothing
    if isnothing(ruled)
        result = call(f)
        has_pullback(result) && return Outcome(result[1], result[2], false)
        ruled = isnothing(result) ? nothing : by_loaded_rule(f, call, project)
        if isnothing(ruled)
            types = join(("::$(ndims(x) == 0 ? eltype(x) : typeof(x))" for x in arrays), ", ")
            options = isempty(keywords) ? "" : "; $(join(map(first, keywords), ", "))"
            error(Base.invokelatest(no_pullback_message, f, name, result, "$name($types$options)"))
        end
        push!(PLAIN_CALLS, key)
    end
    return Outcome(ruled[1], ruled[2], true)
end

"One output for each of the `declared` arrays. A `Diagonal` may be declared as its diagonal."
function output_list(@nospecialize(outputs), declared::Vector{Any}, name::String)
    list = outputs isa Union{Tuple,NamedTuple} ? collect(Any, outputs) : Any[outputs]
    for (i, x) in enumerate(list)
        is_numeric(x) && !(eltype(x) <: AbstractArray) || error(
            "output $i of $name is a $(typeof(x)), not a number or an array of numbers. Name a " *
            "function that picks those from the result y, and makes its cotangent ȳ from theirs:\n" *
            "    f(A) = ((y, back) = rrule(g, A); (y.part, bar -> back(ȳ_from(bar))))",
        )
    end
    if length(list) != length(declared)
        error("$name returned $(length(list)) outputs, but $(length(declared)) were declared")
    end
    return list
end

is_packed(@nospecialize(x), declared::Array) = x isa Diagonal && ndims(declared) == 1

function store_output!(out::Array, @nospecialize(x), what::String)
    return store!(out, is_packed(x, out) ? x.diag : x, what)
end

function store!(out::Array, @nospecialize(x), what::String)
    x isa Union{Number,AbstractArray} || error("$what is a $(typeof(x)), not an array or a number")
    size(x) == size(out) || error("$what has size $(size(x)), but $(size(out)) was expected")
    if eltype(x) <: Complex && eltype(out) <: Real
        error("$what is complex, but $(eltype(out)) was declared")
    end
    return x isa Number ? fill!(out, x) : copyto!(out, x)
end

"Whether a second run gave the output that the cotangents belong to, up to rounding."
function reproduces(saved::Array{T}, @nospecialize(x), what::String) where {T}
    again = store_output!(similar(saved), x, what)
    T <: Integer && return again == saved
    allowed = eps(real(T))^(1 / 3) * maximum(y -> isfinite(y) ? abs(y) : 0.0, saved; init = 0.0)
    return all(i -> isequal(saved[i], again[i]) || abs(saved[i] - again[i]) <= allowed, keys(saved))
end

"From the arguments to the outputs."
function function_operation(parameters...)
    target = Target(parameters...)
    return function (inputs::Vector{Any}, outputs::Vector{Any})
        # The call may load packages, whose methods only a later world can see.
        Base.invokelatest(store_outputs!, outputs, outcome_of(target, inputs), target.name)
    end
end

function store_outputs!(outputs::Vector{Any}, outcome::Outcome, name::String)
    list = output_list(outcome.outputs, outputs, name)
    foreach(i -> store_output!(outputs[i], list[i], "output $i of $name"), eachindex(list))
end

"From the arguments, the outputs and their cotangents to a gradient for each argument that has one."
function function_pullback_operation(parameters...)
    target = Target(parameters...)
    return function (inputs::Vector{Any}, gradients::Vector{Any})
        n, name = length(gradients), target.name
        m = (length(inputs) - n) ÷ 2
        arguments, saved, bars = inputs[1:n], inputs[(n + 1):(n + m)], inputs[(n + m + 1):end]
        outcome = outcome_of(target, arguments)
        pulled = Base.invokelatest(pull_back, outcome, saved, bars, name)
        # A rule has a tangent for every argument, also for those that were left to their defaults.
        outcome.from_rule && pulled isa Tuple && length(pulled) > n && (pulled = pulled[2:(n + 1)])
        Base.invokelatest(store_gradients!, gradients, pulled, arguments, name)
    end
end

"What the pullback makes of the cotangents `given`, which belong to the `saved` outputs."
function pull_back(outcome::Outcome, saved::Vector{Any}, given::Vector{Any}, name::String)
    (; outputs, back, from_rule) = outcome
    isnothing(back) && error("$name returned nothing for its pullback, so it has no gradient")
    list, bars = output_list(outputs, saved, name), Any[]
    for (i, x) in enumerate(list)
        reproduces(saved[i], x, "output $i of $name") || error(
            "output $i of $name changed when it was computed again for the pullback; " *
            "the function must give the same outputs for the same arguments",
        )
        bar = isnothing(given[i]) && !from_rule ? zero(saved[i]) : given[i]
        unpacked = is_packed(x, saved[i]) ? Diagonal : identity
        push!(bars, isnothing(bar) ? nothing : unpacked(owned(bar)))
    end
    return back(from_rule ? rule_cotangent(outputs, list, bars) : shaped_as(outputs, bars))
end

shaped_as(::Tuple, bars) = Tuple(bars)
shaped_as(outputs::NamedTuple, bars) = NamedTuple{keys(outputs)}(Tuple(bars))
shaped_as(_, bars) = only(bars)
