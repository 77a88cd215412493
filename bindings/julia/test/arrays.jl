# The kinds of array that users bring, and the threads that they call from.

@testset "$name" for (name, is_copied, wrap) in Any[
    ("a slice of packed projections", false, x -> view(x, 9:16, :, 2:6, :)),
    ("steps and negative strides", false, x -> view(x, 16:-2:1, :, 6:-1:2, :)),
    (
        "a view of permuted dimensions",
        false,
        x -> view(PermutedDimsArray(x, (1, 3, 2, 4)), 2:9, 3:6, :, :),
    ),
    ("a view split into heads", false, x -> reshape(view(x, 1:16, 2:3, :, :), 8, 4, 6, 2)),
    (
        "a view of a split view",
        false,
        x -> view(reshape(view(reshape(x, 64, 6, 2), 17:48, :, :), 8, 4, 6, 2), :, 3:4, 2:6, :),
    ),
    ("a reshape that has no strides", true, x -> reshape(view(x, 1:12, :, :, :), 8, 6, 6, 2)),
    ("a list of indices", true, x -> view(x, 1:8, :, [5, 1, 2], :)),
]
    _, k, v = qkv()
    q = wrap(randn(Float32, 16, 4, 6, 2))
    @test (Attentile.readable("q", q) !== q) == is_copied
    @test relative_error(attention(q, k, v)[1], attention_formula(q, k, v)[1]) <= 2e-6
end

@testset "an adjoint" begin
    x = randn(Float32, 5, 3)
    @test Attentile.readable("x", x') isa typeof(x')
    @test relative_error(batched_matmul(x', x), matmul_formula(x', x)[:, :, 1, 1]) <= 2e-6
end

if isdefined(Core, :BFloat16)
    @testset "BFloat16" begin
        # Base has no conversions for this type, whose bits are the upper half of a Float32's.
        narrow(x) = reinterpret(Core.BFloat16, reinterpret(UInt16, x)[2:2:end, :, :, :])
        widen(x) = reinterpret(Float32, UInt32.(reinterpret(UInt16, x)) .<< 16)
        arrays = map(narrow, qkv())
        expected = attention_formula(map(widen, arrays)...)[1]
        @test relative_error(widen(attention(arrays...)[1]), expected) <= 5e-3
    end
end

@testset "calls from several tasks" begin
    arrays = qkv(; L=200, S=200)
    tasks = [Threads.@spawn (GC.gc(false); attention(arrays...)[1]) for _ in 1:4]
    @test all(==(attention(arrays...)[1]), fetch.(tasks))
end
