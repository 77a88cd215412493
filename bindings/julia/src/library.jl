# Loads the library, calls it, and turns its statuses into exceptions.

const LIBRARY = Ref{Ptr{Cvoid}}(C_NULL)

function library_path()
    given = get(ENV, "ATTENTILE_LIBRARY", "")
    return isempty(given) ? normpath(@__DIR__, "..", "deps", "build", "libattentile.so") : given
end

function __init__()
    isfile(library_path()) || error(
        "Attentile cannot find its library, $(library_path()). Run Pkg.build(\"Attentile\"), " *
        "or set ATTENTILE_LIBRARY to the path of a libattentile.so.",
    )
    LIBRARY[] = dlopen(library_path())
end

c_function(name::Symbol) = dlsym(LIBRARY[], name)

# attentile_context. The library starts its own threads, and allocates its own workspace.
Base.@kwdef mutable struct Context
    size::Csize_t = sizeof(Context)
    workspace::Ptr{Cvoid} = C_NULL
    workspace_bytes::Csize_t = 0
    stream::Ptr{Cvoid} = C_NULL
    parallel_for::Ptr{Cvoid} = C_NULL
    pool::Ptr{Cvoid} = C_NULL
    threads::Int64 = Threads.nthreads()
end

const INVALID_ARGUMENT, INVALID_TYPE, UNSUPPORTED, OUT_OF_MEMORY = 1, 2, 3, 5

# One status covers both shapes and options, but a message about an option starts with its name.
const ABOUT_AN_OPTION = r"^[^:]*: (scale|dropout_p|\w+_dims|batching_count|ATTENTILE_KERNEL) "

# Nothing may yield between the call and this, because the message belongs to the thread.
function check(status::Cint)
    status == 0 && return nothing
    message = unsafe_string(@ccall $(c_function(:attentile_last_error))()::Cstring)
    if status == INVALID_ARGUMENT && !occursin(ABOUT_AN_OPTION, message)
        throw(DimensionMismatch(message))
    end
    status in (INVALID_ARGUMENT, INVALID_TYPE, UNSUPPORTED) && throw(ArgumentError(message))
    status == OUT_OF_MEMORY && throw(OutOfMemoryError())
    return error(message)
end

# From Julia 1.12 on, other threads can collect garbage while a kernel runs.
macro long_ccall(call)
    return esc(VERSION >= v"1.12" ? :(@ccall gc_safe = true $call) : :(@ccall $call))
end

function run_pass(name::Symbol, args::A) where {A}
    pass, context = c_function(name), Context()
    return check(@long_ccall $pass(args::Ref{A}, context::Ref{Context})::Cint)
end

function run_pass(name::Symbol, args::A, gradients::G) where {A,G}
    pass, context = c_function(name), Context()
    return check(@long_ccall $pass(args::Ref{A}, gradients::Ref{G}, context::Ref{Context})::Cint)
end

# What the `_result` function `name` says about the member `result` of `args`.
function describe(name::Symbol, args::A, result::Symbol) where {A}
    member = pointer_from_objref(args) + fieldoffset(A, Base.fieldindex(A, result))
    check(@ccall $(c_function(name))(args::Ref{A}, member::Ptr{Tensor})::Cint)
    return getfield(args, result)::Tensor
end
