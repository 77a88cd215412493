@testset "batched_matmul in $T" for T in (Float32, Float16, Float64)
    x, y = randn(T, 30, 40, 2, 1), randn(T, 40, 50, 2, 3)
    out = batched_matmul(x, y)
    @test out isa Array{T,4}
    @test relative_error(out, matmul_formula(x, y)) <= TOLERANCES[T]
end

@testset "a matrix and a batch" begin
    matrix, batch = randn(Float32, 4, 4), randn(Float32, 4, 4, 3)
    for (x, y) in Any[(matrix, batch), (batch, matrix)]
        out, back = pullback(batched_matmul, x, y)
        @test relative_error(out, matmul_formula(x, y)[:, :, :, 1]) <= TOLERANCES[Float32]
        @test size(back(out).x) == size(x) && size(back(out).y) == size(y)
    end
end

@testset "contracting and batching dims, and the pullback" for _ in 1:8
    x, y = randn(Float32, 3, 4, 2, 1), randn(Float32, 4, 5, 2, 6)
    grad_out = randn(Float32, 3, 5, 2, 6)
    x_dims, y_dims = randperm(4), randperm(4)  # where each dimension goes
    out, back = pullback(
        batched_matmul,
        permutedims(x, invperm(x_dims)),
        permutedims(y, invperm(y_dims));
        lhs_contracting_dim=x_dims[2],
        rhs_contracting_dim=y_dims[1],
        lhs_batching_dims=(x_dims[3], x_dims[4]),
        rhs_batching_dims=(y_dims[3], y_dims[4]),
    )
    @test relative_error(out, matmul_formula(x, y)) <= TOLERANCES[Float32]
    grad_x, grad_y = back(grad_out)
    expected_x = numerical_gradient(x -> inner(matmul_formula(x, y), grad_out), x)
    expected_y = numerical_gradient(y -> inner(matmul_formula(x, y), grad_out), y)
    @test relative_error(permutedims(grad_x, x_dims), expected_x) <= 2 * TOLERANCES[Float32]
    @test relative_error(permutedims(grad_y, y_dims), expected_y) <= 2 * TOLERANCES[Float32]
end

@testset "batched_matmul's errors" begin
    x = randn(Float32, 3, 4, 2, 1)
    @test_throws DimensionMismatch(
        "batched_matmul: the contracted axis of x has size 4 and that of y has 3; \
         they must have the same size",
    ) batched_matmul(x, x)
    for dim in (0, 3, 5)
        @test_throws "ArgumentError: rhs_contracting_dim is $dim" batched_matmul(
            x, x; rhs_contracting_dim=dim
        )
    end
end
