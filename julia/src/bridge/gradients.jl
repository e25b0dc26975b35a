# What the user's pullback returns: a gradient for each argument, and before those, if it is an
# rrule's, the tangent of the function itself. An rrule's may also end in zeros for its constants.

"The ancestor of `x`'s type with this name. ChainRulesCore is recognised, not depended on."
function ancestor(@nospecialize(x), name::Symbol)
    T = typeof(x)
    while T !== Any
        nameof(T) === name && return T
        T = supertype(T)
    end
    return nothing
end

function unthunked(@nospecialize(x))
    while !isnothing(local thunk = ancestor(x, :AbstractThunk))
        x = parentmodule(thunk).unthunk(x)
    end
    return x
end

is_numeric(@nospecialize(x)) = x isa Union{Number,AbstractArray}

is_rule_zero(@nospecialize(x)) = !isnothing(ancestor(x, :AbstractZero))

is_absent(@nospecialize(x)) = isnothing(x) || is_rule_zero(x)

"""
An rrule's result without the tangents after those of the `n` arrays, such as an algorithm's. They
must all be ChainRules' zeros, since anything else may be a gradient that is out of place.
"""
function without_constants(@nospecialize(pulled), n::Int)
    pulled isa Tuple && length(pulled) > n + 1 && is_rule_zero(first(pulled)) || return pulled
    return all(is_rule_zero, pulled[(n + 2):end]) ? pulled[1:(n + 1)] : pulled
end

"""
Whether a tuple with one entry too many starts with a gradient, so that its last is the extra one.

A function's tangent is absent or has fields, but some write a zero for it. Such a zero is in doubt
only if it fits the first argument and the tuple ends as `(dA, nothing)` does.
"""
function starts_with_gradient(@nospecialize(pulled::Tuple), argument::Array)
    head = unthunked(first(pulled))
    is_numeric(head) || return false
    iszero(head) || return true
    return !(head isa Integer) && size(head) == size(argument) && is_absent(last(pulled))
end

function store_gradients!(gradients::Vector{Any}, @nospecialize(pulled), arguments, name::String)
    n = length(arguments)
    demand = "the pullback of $name must return a tuple with a gradient for each of its $n arguments"
    pulled isa Tuple || error("$demand, got a $(typeof(pulled))")
    pulled = without_constants(pulled, n)
    length(pulled) < n && error("$demand, got $(length(pulled)) entries")
    if length(pulled) > n + 1
        error("$demand, got $(length(pulled)) entries. If they are an rrule's, pick those of the " *
              "arrays. For the arguments 1 and 3 of g, that is\n" *
              "    f(A, B) = ((y, back) = rrule(g, A, c, B); (y, ȳ -> back(ȳ)[[2, 4]]))")
    end
    if length(pulled) > n && starts_with_gradient(pulled, first(arguments))
        error("$demand, got $(n + 1) entries. The first would then be the tangent of the function " *
              "itself, as in an rrule, but it is a $(typeof(first(pulled))). Keywords get no entry")
    end
    for i in 1:n
        x, what = pulled[end - n + i], "gradient $i of $name"
        if isnothing(gradients[i])
            check_unused(x, arguments[i], what)
        else
            store_gradient!(gradients[i], unthunked(x), what)
        end
    end
end

"An integer's gradient is not used. One of the wrong size shows that the entries are out of place."
function check_unused(@nospecialize(x), argument::Array, what::String)
    if is_numeric(x) && size(x) != size(argument) && !iszero(x)
        error("$what has size $(size(x)), but belongs to integers of size $(size(argument)). " *
              "Return the gradients in the order of the arguments, with `nothing` for integers")
    end
end

function store_gradient!(out::Array, @nospecialize(x), what::String)
    is_absent(x) && return fill!(out, 0)
    if !isnothing(ancestor(x, :NotImplemented))
        error("$what is not implemented by its rrule. If that argument is a constant, name a " *
              "function that takes it by keyword, and picks the other gradients from the rule's")
    end
    return store!(out, eltype(out) <: Real && is_numeric(x) ? real(x) : x, what)
end
