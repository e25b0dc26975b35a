using LinearAlgebra, PyFactor, Random, Test

include("helpers.jl")

@testset "PyFactor" begin
    Random.seed!(20240229)
    @testset "$name" for name in ("factors", "truncation", "pullbacks", "checks", "triangular")
        include("$name.jl")
    end
end
