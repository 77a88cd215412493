# attention.jl compiles this program itself. The target puts it under the project's checks.
enable_language(C)
add_library(julia_benchmark OBJECT attention.c)
set_target_properties(julia_benchmark PROPERTIES C_STANDARD 99 C_EXTENSIONS ON)
target_link_libraries(julia_benchmark PRIVATE attentile::attentile attentile_warnings)
