# attentile_attention_args, up to the last member that is used here.
Base.@kwdef mutable struct AttentionArgs
    size::Csize_t = sizeof(AttentionArgs)
    q::Tensor = ABSENT
    k::Tensor = ABSENT
    v::Tensor = ABSENT
    out::Tensor = ABSENT
    lse::Tensor = ABSENT
    row_stats::Tensor = ABSENT
    weights::Tensor = ABSENT
    query_offsets::Tensor = ABSENT
    key_ranges::Tensor = ABSENT
    mask::Tensor = ABSENT
    bias::Tensor = ABSENT
    alibi_slopes::Tensor = ABSENT
    sinks::Tensor = ABSENT
    dropout_seed::Tensor = ABSENT
    scale::Float64 = 0
    softcap::Float64 = 0
    dropout_p::Float64 = 0
    query_offset::Int64 = 0
    window_left::Int64 = 0
    window_right::Int64 = 0
    has_scale::Int32 = 0
    has_query_offset::Int32 = 1  # in LuxLib, the first query sits at the first key
    has_window_left::Int32 = 0
    has_window_right::Int32 = 0
    causal::Int32 = 0
    deterministic::Int32 = 0
end

# attentile_attention_gradients, likewise.
Base.@kwdef mutable struct AttentionGradients
    size::Csize_t = sizeof(AttentionGradients)
    out::Tensor = ABSENT
    lse::Tensor = ABSENT
    weights::Tensor = ABSENT
    q::Tensor = ABSENT
    k::Tensor = ABSENT
    v::Tensor = ABSENT
    bias::Tensor = ABSENT
end

# The dimensions that are the library's [batch..., heads, tokens, features].
function attention_dims(::Val{N}, head_dim::Int, token_dim::Int) where {N}
    batch = ntuple(axis -> N + 1 - axis, Val(N - 3))
    return (batch..., 6 - head_dim - token_dim, token_dim, head_dim)
end

function attention_tensor(x::AbstractArray, head_dim::Int=1, token_dim::Int=3)
    return Tensor(x, attention_dims(Val(ndims(x)), head_dim, token_dim))
end

# LuxLib adds a bias of any type, and the library takes q's or Float32.
converted_bias(bias, ::Type) = bias
function converted_bias(bias::AbstractArray{B}, ::Type{T}) where {B<:Real,T}
    return B in (T, Float32) ? bias : (T === Float64 ? Float64 : Float32).(bias)
end

"""
    out, weights = scaled_dot_product_attention(q, k, v; keywords...)

Softmax attention, with the keywords of LuxLib's function of this name. By default `q` is
`(D, H, L, batch...)`, `k` is `(D, Hkv, S, batch...)` and `v` is `(Dv, Hkv, S, batch...)`, where `H`
is a multiple of `Hkv`. `out` is always `(Dv, H, L, batch...)`.

# Keywords

- `head_dim=1`, `token_dim=3`: which of the first three dimensions hold the features and the tokens.
- `scale=nothing`: what the dot products are divided by; `sqrt(D)` by default.
- `mask=nothing`: `Bool`s that broadcast to `(S, L, H, batch...)`; `true` keeps a key.
- `bias=nothing`: numbers that broadcast to the same size, and are added to the logits.
- `is_causal=nothing`: if `true`, query `i` sees the keys `1:i`.
- `return_attention_weights=false`: if `true`, `weights` is `(S, L, H, batch...)`, not `nothing`.
- `dropout_p=0`, `rng=Random.default_rng()`: dropout of the weights. `fdrop` can only be `identity`.
"""
function scaled_dot_product_attention(q, k, v; keywords...)
    return first(attend(q, k, v, false; keywords...))
end

function pullback(::typeof(scaled_dot_product_attention), q, k, v; keywords...)
    return attend(q, k, v, true; keywords...)
end

function attend(
    q::AbstractArray,
    k::AbstractArray,
    v::AbstractArray,
    saves::Bool;
    head_dim::Int=1,
    token_dim::Int=3,
    scale::Union{Real,Nothing}=nothing,
    mask::Union{AbstractArray,Nothing}=nothing,
    bias::Union{AbstractArray,Nothing}=nothing,
    is_causal::Union{Bool,Nothing}=nothing,
    return_attention_weights::Bool=false,
    dropout_p::Real=0,
    rng::AbstractRNG=default_rng(),
    fdrop=identity,
)
    if !(head_dim in 1:3 && token_dim in 1:3 && head_dim != token_dim)
        throw(ArgumentError("head_dim is $head_dim and token_dim is $token_dim; \
                             expected two different numbers from 1 to 3"))
    end
    if min(ndims(q), ndims(k), ndims(v)) < 3
        throw(DimensionMismatch("q, k and v have sizes $(size(q)), $(size(k)) and $(size(v)); \
                                 expected dimensions for features, heads and tokens"))
    end
    fdrop === identity || throw(ArgumentError("fdrop is $fdrop; expected identity, because a \
                                               fused kernel cannot call it. Pass dropout_p"))
    inputs = (
        q=readable("q", q),
        k=readable("k", k),
        v=readable("v", v),
        mask=readable("mask", mask),
        bias=readable("bias", converted_bias(bias, eltype(q))),
        seed=fill(dropout_p == 0 ? 0 : rand(rng, Int64)),
    )
    args = AttentionArgs(;
        scale=scale === nothing ? 0.0 : inv(Float64(scale)),
        has_scale=scale !== nothing,
        causal=is_causal === true,
        dropout_p=Float64(dropout_p),
    )
    args.q = attention_tensor(inputs.q, head_dim, token_dim)
    args.k = attention_tensor(inputs.k, head_dim, token_dim)
    args.v = attention_tensor(inputs.v, head_dim, token_dim)
    args.mask, args.bias = Tensor(inputs.mask), Tensor(inputs.bias)
    dropout_p == 0 || (args.dropout_seed = Tensor(inputs.seed))

    result(name) = describe(:attentile_attention_result, args, name)
    rank = Val(max(ndims(q), ndims(k), ndims(v)))
    out = allocate(eltype(q), result(:out), attention_dims(rank, 1, 3))
    row_major = attention_dims(rank, 1, 2)
    weights = return_attention_weights ? allocate(eltype(q), result(:weights), row_major) : nothing
    row_stats = if saves
        described = result(:row_stats)
        allocate(ELEMENT_TYPES[described.dtype], described, row_major)
    end
    args.out = attention_tensor(out)
    args.weights, args.row_stats = Tensor(weights), Tensor(row_stats)

    arrays = (; inputs..., out, row_stats)
    GC.@preserve arrays weights run_pass(:attentile_attention, args)
    back(grad_out::AbstractArray, grad_weights=nothing) =
        attention_gradients(args, arrays, head_dim, token_dim, grad_out, grad_weights)
    return (out, weights), back
end

# `arrays` owns the memory that `args` points to.
function attention_gradients(args, arrays, head_dim, token_dim, grad_out, grad_weights)
    given = (out=readable("grad_out", grad_out), weights=readable("grad_weights", grad_weights))
    results = map(allocate_gradient, (; arrays.q, arrays.k, arrays.v, arrays.bias))
    gradients = AttentionGradients(;
        out=attention_tensor(given.out),
        weights=Tensor(given.weights),
        q=attention_tensor(results.q, head_dim, token_dim),
        k=attention_tensor(results.k, head_dim, token_dim),
        v=attention_tensor(results.v, head_dim, token_dim),
        bias=Tensor(results.bias),
    )
    GC.@preserve arrays given results run_pass(:attentile_attention_backward, args, gradients)
    return results
end
