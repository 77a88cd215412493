# Plain Float64 formulas, and the accuracy rule. They are loops over dense arrays of one type, so
# that they compile once.

const TOLERANCES = Dict(Float64 => 1e-13, Float32 => 2e-6, Float16 => 7e-4)

dense(@nospecialize(x), rank) = reshape(Array{Float64}(x), ntuple(d -> size(x, d), rank))

# The element of `x` that broadcasts to `index`.
broadcast_at(x, index...) = x[min.(index, size(x))...]

function relative_error(@nospecialize(actual), @nospecialize(expected))
    size(actual) == size(expected) || return Inf
    a, b = vec(Array{Float64}(actual)), vec(Array{Float64}(expected))
    return sqrt(sum(abs2, a - b) / sum(abs2, b))
end

# The arrays are (features, heads, tokens, batch). Returns `out` and `weights`.
function attention_formula(q, k, v; scale=sqrt(size(q, 1)), mask=[1], bias=[0], is_causal=false)
    arrays = (dense(x, 4) for x in (q, k, v, mask, bias))
    return attention_formula(arrays..., Float64(scale), is_causal === true)
end

function attention_formula(q, k, v, mask, bias, scale, is_causal)
    (D, H, L), S, B = size(q), size(k, 3), max(size(q, 4), size(k, 4))
    out, weights = zeros(size(v, 1), H, L, B), zeros(S, L, H, B)
    for b in 1:B, h in 1:H, l in 1:L
        shared, total = cld(h, H ÷ size(k, 2)), 0.0
        for s in 1:S
            (broadcast_at(mask, s, l, h, b) == 0 || (is_causal && s > l)) && continue
            product = sum(d -> broadcast_at(q, d, h, l, b) * broadcast_at(k, d, shared, s, b), 1:D)
            total += weights[s, l, h, b] = exp(product / scale + broadcast_at(bias, s, l, h, b))
        end
        for s in 1:S
            total > 0 && (weights[s, l, h, b] /= total)
            for d in axes(v, 1)
                out[d, h, l, b] += weights[s, l, h, b] * broadcast_at(v, d, shared, s, b)
            end
        end
    end
    return out, weights
end

# The arrays are (rows, columns, batch, batch).
function matmul_formula(x::Array{Float64,4}, y::Array{Float64,4})
    out = zeros(size(x, 1), size(y, 2), max(size(x, 3), size(y, 3)), max(size(x, 4), size(y, 4)))
    for index in CartesianIndices(out), term in axes(x, 2)
        i, j, a, b = Tuple(index)
        out[index] += broadcast_at(x, i, term, a, b) * broadcast_at(y, term, j, a, b)
    end
    return out
end
matmul_formula(x, y) = matmul_formula(dense(x, 4), dense(y, 4))

inner(a, b) = sum(vec(dense(a, 4)) .* vec(dense(b, 4)))

# The gradient of the number `f(x)` by central differences, which are good to about 1e-9.
function numerical_gradient(@nospecialize(f), @nospecialize(x))
    moved, gradient, step = Array{Float64}(x), zeros(size(x)), 1e-5
    for index in eachindex(moved)
        middle = moved[index]
        moved[index] = middle + step
        above = f(moved)
        moved[index] = middle - step
        gradient[index] = (above - f(moved)) / 2step
        moved[index] = middle
    end
    return gradient
end
