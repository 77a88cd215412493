"""
Fused attention and batched matrix products on the CPU, with the arguments of LuxLib's functions.

See [`scaled_dot_product_attention`](@ref), [`batched_matmul`](@ref) and [`pullback`](@ref).
"""
module Attentile

using Libdl: dlopen, dlsym
using LinearAlgebra: Adjoint, Transpose
using Random: AbstractRNG, default_rng

export batched_matmul, scaled_dot_product_attention

"""
    result, back = Attentile.pullback(f, arrays...; keywords...)

Call `f`, which is [`scaled_dot_product_attention`](@ref) or [`batched_matmul`](@ref), and also
return the function that maps the gradient of the result to those of the arrays.

- For attention, `back(grad_out, grad_weights=nothing)` returns `(; q, k, v, bias)`.
- For the product, `back(grad_out)` returns `(; x, y)`.

`back` reads the arguments, and attention's `out`, so do not change them before you call it.
"""
function pullback end

include("tensor.jl")
include("library.jl")
include("attention.jl")
include("batched_matmul.jl")

end
