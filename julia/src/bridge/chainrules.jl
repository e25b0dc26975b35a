# The pullback of a plain function, from its ChainRules `rrule`. ChainRulesCore is not a dependency:
# it comes from the user's environment, and only once a function turns out to need it.

const CORE = Base.PkgId(Base.UUID("d360d2e6-b24c-11e9-a2a3-2a2ae2dbcce4"), "ChainRulesCore")
"The package with the rules for Base and the standard library."
const STANDARD_RULES = Base.PkgId(Base.UUID("082447d4-558c-5d27-93f4-14fc19e9eca2"), "ChainRules")

"Load `package` if an environment has it, even as a dependency of another, and say if it is there."
function load_if_present(package::Base.PkgId, project)
    isnothing(Base.locate_package(package)) && return Base.root_module_exists(package)
    isnothing(project) || check_versions(project, [package])
    Base.require(package)
    return true
end

"""
As `by_rule`, after loading what may hold the rule. Many packages keep their rules in an extension,
which appears only with ChainRulesCore.
"""
function by_loaded_rule(@nospecialize(f), @nospecialize(call), project)
    for package in (CORE, STANDARD_RULES)
        load_if_present(package, project) || break
        result = by_rule(f, call)
        isnothing(result) || return result
    end
    return nothing
end

"`(outputs, pullback)` from the rule of `f`, or `nothing`. `call(g, x...)` adds the user's arguments."
function by_rule(@nospecialize(f), @nospecialize(call))
    core = Base.root_module(CORE)
    isassigned(CONFIG) || (CONFIG[] = Base.invokelatest(new_config, core))
    # With a config, `rrule` also finds the rules that take none.
    return call(Base.invokelatest(getproperty, core, :rrule), CONFIG[], f)
end

const CONFIG = Ref{Any}()

"A `RuleConfig`. Its supertype exists only now, so it has to be defined now."
function new_config(core::Module)
    scope, abilities = Module(:PyFactorRules), Union{core.HasReverseMode,core.NoForwardsMode}
    Core.eval(scope, :(struct Config <: $(core.RuleConfig{abilities}) end))
    Core.eval(scope, :($core.rrule_via_ad(c::Config, x...; kw...) = $called_back(c, x...; kw...)))
    return Core.eval(scope, :(Config()))
end

"A rule may ask for the pullback of another function. All we can offer is that function's own rule."
function called_back(config, f, arguments...; keywords...)
    result = Base.root_module(CORE).rrule(config, f, arguments...; keywords...)
    isnothing(result) || return result
    return error("the rrule asks for the derivative of $f, which has no rrule, and pyfactor does " *
                 "not differentiate Julia code. Let Zygote do that, and name a function such as\n" *
                 "    f(A) = Zygote.pullback(g, A)")
end

"""
The cotangent of `outputs` as rules expect it: each of the `bars` in the space of its output, such as
a `Diagonal`, with ChainRules' zeros for the unused, and a `Tangent` for a tuple.
"""
function rule_cotangent(@nospecialize(outputs), list::Vector{Any}, bars::Vector{Any})
    core = Base.root_module(CORE)
    each = map(list, bars) do x, bar
        eltype(x) <: Integer && return core.NoTangent()
        return isnothing(bar) ? core.ZeroTangent() : core.ProjectTo(x)(bar)
    end
    outputs isa Tuple && return core.Tangent{typeof(outputs)}(each...)
    outputs isa NamedTuple && return core.Tangent{typeof(outputs)}(; zip(keys(outputs), each)...)
    return only(each)
end
