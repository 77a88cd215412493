const MAX_BATCHING_DIMS = 6

# attentile_batched_matmul_args
Base.@kwdef mutable struct BatchedMatmulArgs
    size::Csize_t = sizeof(BatchedMatmulArgs)
    x::Tensor
    y::Tensor
    out::Tensor = ABSENT
    contracting_dims::NTuple{2,Int64}
    batching_dims::NTuple{2,NTuple{MAX_BATCHING_DIMS,Int64}}
    batching_count::Int64
    has_contracting_dims::Int32 = 1
    has_batching_dims::Int32 = 1
end

# attentile_batched_matmul_gradients
Base.@kwdef mutable struct BatchedMatmulGradients
    size::Csize_t = sizeof(BatchedMatmulGradients)
    out::Tensor
    x::Tensor
    y::Tensor
end

# The library's axis for the contracted dimension, and its list of batching axes. It counts from 0,
# takes a negative axis as one from the end, and puts the first batching axis outermost.
function matmul_axes(side::String, rank::Int, contracting::Int, batching::Dims)
    dims = (contracting, batching...)
    if !(length(dims) == rank - 1 && allunique(dims) && all(in(1:rank), dims))
        throw(ArgumentError("$(side)_contracting_dim is $contracting and $(side)_batching_dims is \
                             $batching; expected $(rank - 1) different numbers from 1 to $rank"))
    end
    return contracting - 1, ntuple(i -> get(reverse(batching), i, 1) - 1, Val(MAX_BATCHING_DIMS))
end

"""
    batched_matmul(x, y; lhs_contracting_dim=2, rhs_contracting_dim=1,
                   lhs_batching_dims=(3, ..., N), rhs_batching_dims=(3, ..., N))

Multiply batches of matrices, as LuxLib's function of this name does. Each array has one contracted
dimension, one free dimension, and batching dimensions, which are matched by position and broadcast
where their size is 1. The result is `(x's free dimension, y's free dimension, batch...)`.
"""
batched_matmul(x, y; keywords...) = first(pullback(batched_matmul, x, y; keywords...))

function pullback(
    ::typeof(batched_matmul),
    x::AbstractArray,
    y::AbstractArray;
    lhs_contracting_dim::Int=2,
    rhs_contracting_dim::Int=1,
    lhs_batching_dims::Dims=ntuple(i -> i + 2, Val(max(ndims(x), ndims(y), 2) - 2)),
    rhs_batching_dims::Dims=ntuple(i -> i + 2, Val(max(ndims(x), ndims(y), 2) - 2)),
)
    # As elsewhere in Julia, the dimensions that an array lacks have size 1.
    rank = max(ndims(x), ndims(y), 2)
    inputs = (x=readable("x", x), y=readable("y", y))
    lhs = matmul_axes("lhs", rank, lhs_contracting_dim, lhs_batching_dims)
    rhs = matmul_axes("rhs", rank, rhs_contracting_dim, rhs_batching_dims)
    args = BatchedMatmulArgs(;
        x=Tensor(inputs.x, 1:rank),
        y=Tensor(inputs.y, 1:rank),
        contracting_dims=(lhs[1], rhs[1]),
        batching_dims=(lhs[2], rhs[2]),
        batching_count=rank - 2,
    )
    out_dims = (ntuple(axis -> rank + 1 - axis, Val(rank - 2))..., 1, 2)
    out = allocate(eltype(x), describe(:attentile_batched_matmul_result, args, :out), out_dims)
    args.out = Tensor(out, out_dims)
    GC.@preserve inputs out run_pass(:attentile_batched_matmul, args)
    return out, grad_out -> batched_matmul_gradients(args, inputs, grad_out)
end

# `inputs` owns the memory that `args` points to.
function batched_matmul_gradients(args, inputs, grad_out)
    given, results = readable("grad_out", grad_out), map(allocate_gradient, inputs)
    gradients = BatchedMatmulGradients(;
        out=Tensor(given, (ndims(given):-1:3..., 1, 2)),
        x=Tensor(results.x, 1:args.x.rank),
        y=Tensor(results.y, 1:args.y.rank),
    )
    GC.@preserve inputs given results run_pass(:attentile_batched_matmul_backward, args, gradients)
    return results
end
