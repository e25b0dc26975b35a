# What to tell a user whose function neither returns a pullback nor has a rule that fits.

const FORMS = """
    Name a Julia function of your own, with file=, in one of these forms:
        f(A) = ChainRulesCore.rrule(g, A, more...)  # A rule that takes more than the arrays.
        f(A) = Zygote.pullback(g, A)                # g only calls functions that have rules.
        f(A) = g(A), Ȳ -> (Ā,)                      # Your own formula for Ā."""

const ABOUT_CONFIG = "For config, pass Config(), after `struct Config <: RuleConfig{Union{}} end`."

function no_pullback_message(@nospecialize(f), name::String, @nospecialize(result), call::String)
    demand = "$name must return (outputs, pullback), or have a ChainRules rrule."
    if isnothing(result)
        return "$demand It returned nothing, as rrule does if no rule fits its arguments. The rule " *
               "may be on the in-place function, or take more arguments, or a RuleConfig before " *
               "them. To list the rules of g, call it as 'Package.g' from Python.\n$FORMS"
    end
    demand *= " It returned a $(typeof(result)), and"
    if !Base.root_module_exists(CORE)
        return "$demand ChainRulesCore is not installed. If there is a rule, add ChainRulesCore " *
               "to the project, or ChainRules for a function of Julia itself. Otherwise: $FORMS"
    end
    rules = unique!(String[rule for g in relatives(f) for rule in rule_calls(g)])
    listed = isempty(rules) ? "" : "These rules exist:\n    $(join(first(rules, 6), "\n    "))\n"
    any(startswith("rrule(config,"), rules) && (listed *= "$ABOUT_CONFIG\n")
    if isempty(rules) && !Base.root_module_exists(STANDARD_RULES)
        listed = "The rules for Julia's own functions need ChainRules in the project. "
    end
    return "$demand no rule fits $call. $listed$FORMS"
end

"`f`, and its in-place form if there is one, since that often carries the rule."
function relatives(@nospecialize(f))
    f isa Function || return Any[]
    home, in_place = parentmodule(f), Symbol(nameof(f), '!')
    return isdefined(home, in_place) ? Any[f, getproperty(home, in_place)] : Any[f]
end

"How each rule of `g` is called, with its author's names for the arguments."
function rule_calls(@nospecialize(g))
    calls = String[]
    for method in methods(Base.root_module(CORE).rrule)
        types = Base.unwrap_unionall(method.sig).parameters
        place = findfirst(T -> T === typeof(g), collect(types))
        place in (2, 3) || continue  # After `rrule` itself, and maybe a config.
        names = [Base.isidentifier(x) ? string(x) : "_" for x in Base.method_argnames(method)]
        arguments = [fill("config", place - 2); string(nameof(g)); names[(place + 1):end]]
        keywords = Base.kwarg_decl(method)
        options = isempty(keywords) ? "" : "; $(join(keywords, ", "))"
        push!(calls, "rrule($(join(arguments, ", "))$options)")
    end
    return calls
end
