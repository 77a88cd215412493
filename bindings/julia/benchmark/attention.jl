# Times causal Float32 attention: from Julia, from C, and as a formula on Julia's BLAS.
#
#   julia --project=bindings/julia --threads=auto bindings/julia/benchmark/attention.jl [D H L B]

using Attentile
using LinearAlgebra
using Printf

const ROUNDS = 9

# The steps of LuxLib's function, without its copies, and with one head's scores at a time.
function blas_attention(q, k, v)
    D, H, L, B = size(q)
    out, scores, scale = similar(v), similar(q, L, L), inv(sqrt(Float32(D)))
    @views for b in 1:B, h in 1:H
        mul!(scores, k[:, h, :, b]', q[:, h, :, b], scale, false)
        Threads.@threads for l in 1:L
            column = scores[:, l]
            column[(l + 1):end] .= -Inf32
            largest = @fastmath reduce(max, column; init=-Inf32)
            @fastmath column .= exp.(column .- largest)
            column ./= sum(column)
        end
        mul!(out[:, h, :, b], v[:, h, :, b], scores)
    end
    return out
end

# Returns a function that gives the seconds of one call from C.
function c_timer(q, k, v)
    folder, library = mktempdir(), abspath(Attentile.library_path())
    program, inputs = joinpath(folder, "attention"), joinpath(folder, "inputs")
    headers = joinpath(@__DIR__, "..", "..", "..", "include")
    source = joinpath(@__DIR__, "attention.c")
    run(`cc -std=gnu99 -O2 -I$headers $source $library -Wl,-rpath,$(dirname(library)) -o $program`)
    write(inputs, q, k, v)
    command = pipeline(`$program $(size(q)) $(Threads.nthreads())`; stdin=inputs)
    return () -> parse(Float64, read(command, String))
end

# As in C, the second of two calls. BLAS's threads have stopped spinning by then.
second_call(f) = (f(); @elapsed f())

function main(D=64, H=4, L=4096, B=4)
    BLAS.set_num_threads(Threads.nthreads())
    q, k, v = (randn(Float32, D, H, L, B) for _ in 1:3)
    ours() = scaled_dot_product_attention(q, k, v; is_causal=true)[1]
    ours() ≈ blas_attention(q, k, v) || error("the results differ")

    timers = (() -> second_call(ours), c_timer(q, k, v), () -> @elapsed blas_attention(q, k, v))
    julia, c, blas = minimum([timer() for timer in timers, _ in 1:ROUNDS]; dims=2)
    println("Float32 B$B H$H L$L D$D causal, $(Threads.nthreads()) threads, best of $ROUNDS")
    @printf "Attentile.jl      %8.1f ms\n" 1e3julia
    @printf "attentile from C  %8.1f ms   Julia takes %.3f times as long\n" 1e3c julia / c
    @printf "Julia's BLAS      %8.1f ms   Attentile.jl is %.2f times as fast\n" 1e3blas blas / julia
end

main(parse.(Int, ARGS)...)
