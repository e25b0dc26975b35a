# Julia's `@warn` and `@error`, collected during a request so that Python can raise them as warnings.

"A warning, and the place in Julia's source that logged it."
struct Heard
    file::String
    line::Int
    text::String
end

"""
Keeps the warnings of one request. All else goes to the `outer` logger: lower levels, warnings that
the reply has no room for, and those of a task that outlives the request.
"""
mutable struct Listener <: AbstractLogger
    const outer::AbstractLogger
    const heard::Vector{Heard}
    const lock::ReentrantLock
    open::Bool
end

Listener() = Listener(CoreLogging.current_logger(), Heard[], ReentrantLock(), true)

CoreLogging.min_enabled_level(l::Listener) = CoreLogging.min_enabled_level(l.outer)
CoreLogging.shouldlog(l::Listener, about...) = CoreLogging.shouldlog(l.outer, about...)
CoreLogging.catch_exceptions(l::Listener) = CoreLogging.catch_exceptions(l.outer)

function CoreLogging.handle_message(l::Listener, level, message, from, group, id, file, line; kw...)
    @nospecialize
    if level >= CoreLogging.Warn
        shown(x) = sprint(show, x; context = :limit => true)
        values = String["$key = $(shown(x))" for (key, x) in kw if key !== :maxlog]
        text = join([string(message); values], "\n  ")
        keep!(l, Heard(string(something(file, "Julia")), line isa Integer ? line : 0, text)) && return
    end
    return CoreLogging.handle_message(l.outer, level, message, from, group, id, file, line; kw...)
end

"A loop or a batch repeats a warning with other numbers in it, and the first stands for all."
wording(x::Heard) = x.file, x.line, filter(c -> !(isdigit(c) || c in ".e+-"), x.text)

"Whether the reply is going to tell of `new`."
function keep!(l::Listener, new::Heard)
    @lock l.lock begin
        l.open || return false
        any(old -> wording(old) == wording(new), l.heard) && return true
        length(l.heard) < MOST_WARNINGS || return false
        push!(l.heard, new)
        return true
    end
end

"Stop listening, and return what was heard."
finish!(l::Listener) = @lock l.lock (l.open = false; l.heard)
