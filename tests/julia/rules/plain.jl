# Functions that return no pullback, and their rules.

using ChainRulesCore, LinearAlgebra
import ChainRulesCore: rrule

const RUNS = Ref(0)
runs(_) = RUNS[], nothing

"Its two outputs might be taken for `(outputs, pullback)`."
gram(A, B; by = 1) = (RUNS[] += 1; (by * A' * B, 2B))

function rrule(::typeof(gram), A, B; by = 1)
    function back(bars::Tangent{<:Tuple})
        C̄, D̄ = bars.parts
        C̄ isa ZeroTangent && return NoTangent(), ZeroTangent(), 2D̄
        return NoTangent(), by * B * C̄', Thunk(() -> by * A * C̄ + (D̄ isa ZeroTangent ? 0B : 2D̄))
    end
    return (by * A' * B, 2B), back
end

"Its rule also has a tangent for the argument that has a default."
squares(x, power = 2) = (D = Diagonal(x .^ power), top = argmax(x))

function rrule(::typeof(squares), x, power = 2)
    pull(D̄::Diagonal, ::NoTangent) = NoTangent(), power * x .^ (power - 1) .* D̄.diag, 7.0
    return squares(x, power), bars -> pull(bars.parts.D, bars.parts.top)
end

"Its rule calls back for that of `squares`, or of `cos`, which has none."
nested(x; inner) = inner == "cos" ? cos(x[1]) : squares(x)

function rrule(config::RuleConfig{>:HasReverseMode}, ::typeof(nested), x; inner)
    return inner == "cos" ? rrule_via_ad(config, cos, x[1]) : rrule_via_ad(config, squares, x)
end

unfinished(x) = x
rrule(::typeof(unfinished), x) = x, _ -> (NoTangent(), NotImplemented())

reported(x) = x, "converged"
rrule(::typeof(reported), x) = reported(x), nothing

# As in MatrixAlgebraKit, the rule is on the in-place form.
halves(A) = A / 2, A / 2
halves!(A, out, alg) = halves(A)
function rrule(::typeof(halves!), A, out, alg; tol = 0)
    return halves(A), ((X̄, Ȳ),) -> (NoTangent(), (X̄ + Ȳ) / 2, ZeroTangent(), NoTangent())
end

rule_of_halves(A) = rrule(halves, A)
rule_in_place(A) = rrule(halves!, A, nothing, :fast)
array_second(A) = A, Ȳ -> (NoTangent(), ZeroTangent(), Ȳ)
