using LinearAlgebra, PyFactor, Random, Test

include("helpers.jl")

@testset "PyFactor" begin
    Random.seed!(20240229)
    files = ("factors", "truncation", "pullbacks", "checks", "blocks", "triangular")
    @testset "$name" for name in files
        include("$name.jl")
    end
end
