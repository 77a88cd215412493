# Builds the library for the CPU from the checkout that holds this package, unless
# ATTENTILE_LIBRARY names one.
if isempty(get(ENV, "ATTENTILE_LIBRARY", ""))
    checkout = normpath(@__DIR__, "..", "..", "..")
    isfile(joinpath(checkout, "CMakeLists.txt")) || error(
        "Attentile is not inside a checkout of attentile, so it cannot build its library. " *
        "Set ATTENTILE_LIBRARY to the path of a libattentile.so.",
    )
    build = joinpath(@__DIR__, "build")
    jobs = get(ENV, "CMAKE_BUILD_PARALLEL_LEVEL", string(Sys.CPU_THREADS))
    run(`cmake -S $checkout -B $build -DATTENTILE_CUDA=OFF`)
    run(`cmake --build $build --target attentile --parallel $jobs`)
end
