const attention = scaled_dot_product_attention

# Four query heads share two key heads, and the values have a size of their own.
function qkv(T=Float32; L=5, S=7, B=2)
    return randn(T, 8, 4, L, B), randn(T, 8, 2, S, B), randn(T, 6, 2, S, B)
end

@testset "attention in $T" for T in (Float32, Float16, Float64)
    q, k, v = qkv(T; L=70, S=150)
    out, weights = attention(q, k, v)
    @test out isa Array{T,4} && weights === nothing
    @test relative_error(out, attention_formula(q, k, v)[1]) <= TOLERANCES[T]
end

@testset "attention with $(join(keys(keywords), ", "))" for keywords in Any[
    (; scale=4),
    (; is_causal=true),
    (; is_causal=false),
    (; mask=rand(Bool, 7, 5, 4, 2)),
    (; mask=bitrand(7, 1, 1, 2), is_causal=true),
    (; bias=randn(Float32, 7, 5)),
    (; bias=-(1:7), scale=1//2),
]
    q, k, v = qkv()
    results = attention(q, k, v; return_attention_weights=true, keywords...)
    for (actual, expected) in zip(results, attention_formula(q, k, v; keywords...))
        @test relative_error(actual, expected) <= TOLERANCES[Float32]
    end
end

@testset "head_dim=$head_dim, token_dim=$token_dim" for head_dim in 1:3,
    token_dim in setdiff(1:3, head_dim)

    arrays, grad_out = qkv(), randn(Float32, 6, 4, 5, 2)
    order = invperm((head_dim, 6 - head_dim - token_dim, token_dim, 4))
    moved = map(x -> permutedims(x, order), arrays)
    (out, _), back = pullback(attention, moved...; head_dim, token_dim)
    @test relative_error(out, attention_formula(arrays...)[1]) <= TOLERANCES[Float32]
    expected = pullback(attention, arrays...; head_dim=1, token_dim=3)[2](grad_out)
    for name in (:q, :k, :v)
        @test relative_error(back(grad_out)[name], permutedims(expected[name], order)) <= 4e-6
    end
end

@testset "batch dimensions" begin
    q, k, v = qkv(; B=6)
    out = attention(q, k, v)[1]
    in_two(x) = reshape(x, size(x)[1:3]..., 2, 3)
    @test attention(in_two(q), in_two(k), in_two(v))[1] == in_two(out)
    @test attention(q[:, :, :, 1], k[:, :, :, 1], v[:, :, :, 1])[1] == out[:, :, :, 1]
    shared = k[:, :, :, 1:1], v[:, :, :, 1:1]
    @test relative_error(attention(q, shared...)[1], attention_formula(q, shared...)[1]) <= 2e-6
end

@testset "no queries, and no keys" begin
    @test size(attention(qkv(; L=0)...)[1]) == (6, 4, 0, 2)
    @test attention(qkv(; S=0)...)[1] == zeros(6, 4, 5, 2)
end

@testset "attention's pullback" begin
    q, k, v = qkv()
    arrays = Any[q, k, v, randn(Float32, 7, 1, 4)]
    keywords = (; scale=2, is_causal=true, mask=bitrand(7, 5))
    grad_out, grad_weights = randn(Float32, 6, 4, 5, 2), randn(Float32, 7, 5, 4, 2)
    function loss(q, k, v, bias)
        out, weights = attention_formula(q, k, v; bias, keywords...)
        return inner(out, grad_out) + inner(weights, grad_weights)
    end

    # The pullback alone keeps its arrays alive.
    back = pullback(attention, copy(q), copy(k), copy(v); bias=copy(arrays[4]), keywords...)[2]
    GC.gc(false)
    foreach(x -> fill(NaN32, size(x)), repeat(arrays, 100))
    gradients = back(grad_out, grad_weights)
    @test keys(gradients) == (:q, :k, :v, :bias)
    for i in 1:4
        expected = numerical_gradient(x -> loss(setindex!(copy(arrays), x, i)...), arrays[i])
        @test relative_error(gradients[i], expected) <= 2 * TOLERANCES[Float32]
    end
end

@testset "dropout" begin
    q, k, v = qkv(; L=50, S=50)
    dropped(seed) = pullback(
        attention, q, k, v; dropout_p=0.25, rng=Xoshiro(seed), return_attention_weights=true
    )
    (out, weights), back = dropped(1)
    @test 0.23 < count(iszero, weights) / length(weights) < 0.27
    expected = attention_formula(q, k, v)[2] .* (weights .!= 0) / 0.75
    @test relative_error(weights, expected) <= TOLERANCES[Float32]
    @test out == dropped(1)[1][1] != dropped(2)[1][1]
    # `out` is linear in `v`, so this holds only if both passes drop the same weights.
    @test inner(back(out).v, v) ≈ inner(out, out) rtol = 1e-5
end

@testset "attention's errors" begin
    q, k, v = qkv()
    @test_throws DimensionMismatch(
        "attention: q has 3 heads and k has 2; the query heads must be a multiple of the key heads"
    ) attention(q[:, 1:3, :, :], k, v)
    @test_throws r"^DimensionMismatch: attention: mask has shape \[7, ?5\]" attention(
        q, k, v; mask=trues(5, 7)
    )
    back = pullback(attention, q, k, v)[2]
    @test_throws "DimensionMismatch: attention backward: the gradient of out has shape" back(q)
    @test_throws "DimensionMismatch: q, k and v have" attention(q[:, 1, :, 1], k, v)
    @test_throws r"^DimensionMismatch: attention: q has 9 axes" attention(
        reshape(q, 8, 4, 5, 1, 1, 1, 1, 1, 2), k, v
    )
    @test_throws r"^ArgumentError: attention: k has type float64 and q has float32" attention(
        q, Float64.(k), v
    )
    @test_throws "ArgumentError: v has type ComplexF32" attention(q, k, ComplexF32.(v))
    @test_throws "ArgumentError: attention: scale is inf" attention(q, k, v; scale=0)
    @test_throws "ArgumentError: head_dim is 3 and token_dim is 3" attention(
        q, k, v; head_dim=3, token_dim=3
    )
    @test_throws "ArgumentError: fdrop is abs" attention(q, k, v; fdrop=abs)
end
