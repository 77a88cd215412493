using Attentile
using Attentile: pullback
using Random
using Test

Random.seed!(0)

include("formulas.jl")

@testset "Attentile" begin
    include("attention.jl")
    include("batched_matmul.jl")
    include("arrays.jl")
    include("manual.jl")
end
