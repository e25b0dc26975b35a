# The work of benchmarks/julia.py, timed in Julia on arrays that are already there.

using PyFactor

value(A, _...) = @elapsed(svd_compact(A)), nothing
gradient(A, bars...) = @elapsed(last(pullback(svd_compact, A))(bars)), nothing
