"An imitation of the names that pyfactor uses, so that the tests install nothing."
module ChainRulesCore

using LinearAlgebra: Diagonal

export rrule, rrule_via_ad, RuleConfig, HasReverseMode
export NoTangent, ZeroTangent, NotImplemented, Tangent, Thunk

abstract type RuleConfig{Abilities} end
struct HasReverseMode end
struct NoForwardsMode end

rrule(f, arguments...; keywords...) = nothing
rrule(::RuleConfig, f, arguments...; keywords...) = rrule(f, arguments...; keywords...)
function rrule_via_ad end

abstract type AbstractZero end
struct NoTangent <: AbstractZero end
struct ZeroTangent <: AbstractZero end
struct NotImplemented end

abstract type AbstractThunk end
struct Thunk <: AbstractThunk
    delayed::Function
end
unthunk(x::Thunk) = x.delayed()

struct Tangent{Primal}
    parts::Any
    Tangent{Primal}(parts...; named...) where {Primal} = new(isempty(parts) ? (; named...) : parts)
end

ProjectTo(x) = typeof(x)
ProjectTo(::Diagonal) = Diagonal

end
