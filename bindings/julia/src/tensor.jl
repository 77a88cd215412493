# Julia's arrays as the library's views of memory.

const MAX_RANK = 8

# attentile_tensor. Its axes are a list of an array's dimensions, called `dims` below.
Base.@kwdef struct Tensor
    data::Ptr{Cvoid} = C_NULL
    dtype::Int32 = 0
    device_type::Int32 = 0
    device_index::Int32 = 0
    rank::Int32 = 0
    shape::NTuple{MAX_RANK,Int64} = ntuple(Returns(0), MAX_RANK)
    strides::NTuple{MAX_RANK,Int64} = ntuple(Returns(0), MAX_RANK)
end

const ABSENT = Tensor()

# In the order of attentile_dtype. Julia 1.10 has no BFloat16.
const BFLOAT16 = isdefined(Core, :BFloat16) ? Core.BFloat16 : Union{}
const ELEMENT_TYPES = Type[Float32, Float16, BFLOAT16, Float64, Bool, Int32, Int64]

is_strided(::AbstractArray) = false
is_strided(::Union{DenseArray,Base.StridedReinterpretArray}) = true
is_strided(x::Union{PermutedDimsArray,Adjoint{<:Real},Transpose{<:Real}}) = is_strided(parent(x))
function is_strided(x::SubArray)
    return is_strided(parent(x)) && parentindices(x) isa Tuple{Vararg{Base.RangeIndex}}
end

# Splitting a view's dimension into heads keeps it strided, but merging dimensions may not.
function is_strided(x::Base.ReshapedArray)
    is_strided(parent(x)) || return false
    try
        strides(x)
    catch exception
        exception isa ArgumentError ? (return false) : rethrow()
    end
    return true
end

# `x` itself if strides describe it, and otherwise a copy, as for a BitArray.
readable(name::String, ::Nothing) = nothing
function readable(name::String, x::AbstractArray{T}) where {T}
    T in ELEMENT_TYPES || throw(ArgumentError("$name has type $T, which attentile does not take"))
    return is_strided(x) ? x : copyto!(Array{T}(undef, size(x)), x)
end

# The caller keeps `x` alive while the library uses the view.
Tensor(::Nothing, dims) = ABSENT
function Tensor(x::AbstractArray{T}, dims) where {T}
    # The library refuses a rank that does not fit.
    listed(values, beyond) = ntuple(Val(MAX_RANK)) do axis
        axis <= length(dims) ? get(values, dims[axis], beyond) : 0
    end
    dtype = findfirst(==(T), ELEMENT_TYPES)
    data = Base.unsafe_convert(Ptr{T}, Base.cconvert(Ptr{T}, x))
    return Tensor(data, dtype, 0, 0, length(dims), listed(size(x), 1), listed(strides(x), 0))
end

# A column-major array is a row-major one with its dimensions reversed.
reversed_dims(x) = ndims(x):-1:1
reversed_dims(::Nothing) = ()
Tensor(x) = Tensor(x, reversed_dims(x))

# An array whose dimension `dims[i]` is axis `i` of a result that the library has described.
function allocate(::Type{T}, result::Tensor, dims::NTuple{N,Int}) where {T,N}
    return Array{T,N}(undef, map(axis -> result.shape[axis], invperm(dims)))
end

allocate_gradient(::Nothing) = nothing
allocate_gradient(x::AbstractArray{T}) where {T} = Array{T}(undef, size(x))
