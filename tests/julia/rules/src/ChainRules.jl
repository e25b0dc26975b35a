"An imitation with one rule. No test loads it, so pyfactor has to."
module ChainRules

using ChainRulesCore

function ChainRulesCore.rrule(::typeof(inv), A::Matrix)
    B = inv(A)
    return B, B̄ -> (NoTangent(), Thunk(() -> -B' * B̄ * B'))
end

end
