cmake_minimum_required(VERSION 3.25)
project(attentile VERSION 0.1.0 DESCRIPTION "Attention kernels for CPUs and NVIDIA GPUs" LANGUAGES CXX)

# The environment gives these their defaults, since that is the easiest way through pip.
function(attentile_setting name default help)
  if(NOT "$ENV{${name}}" STREQUAL "")
    set(default "$ENV{${name}}")
  endif()
  set(${name} "${default}" CACHE STRING "${help}")
endfunction()
attentile_setting(ATTENTILE_CUDA AUTO "Build the GPU kernels: ON, OFF, or AUTO (given a GPU or nvcc)")
attentile_setting(ATTENTILE_CUDA_CARDS native "The cards to build for: native, all, or such as 80,90")
option(ATTENTILE_WERROR "Treat compiler warnings as errors" OFF)
option(ATTENTILE_TESTS "Build the C++ tests and the C and C++ examples" OFF)
set(ATTENTILE_SANITIZE "" CACHE STRING "The value of -fsanitize for host code, such as address,undefined")

include(GNUInstallDirs)
include(cmake/compilers.cmake)
include(cmake/cuda.cmake)
include(cmake/sources.cmake)
if(ATTENTILE_TESTS)
  enable_testing()
endif()

# Everything below the C ABI. The back ends add their sources to it, and the tests link it.
add_library(attentile_internal STATIC ${common_sources})
target_include_directories(attentile_internal PUBLIC src include)
target_link_libraries(attentile_internal
  PRIVATE attentile_warnings PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
include(cmake/cpu_kernels.cmake)
if(ATTENTILE_WITH_CUDA)
  target_compile_definitions(attentile_internal PUBLIC ATTENTILE_WITH_CUDA)
  include(cmake/gpu_kernels.cmake)
endif()

# The C ABI, as objects, so that the test program needs no shared library beside it.
add_library(attentile_api OBJECT ${api_sources})
target_compile_definitions(attentile_api PRIVATE ATTENTILE_VERSION="${PROJECT_VERSION}")
target_link_libraries(attentile_api PRIVATE attentile_warnings PUBLIC attentile_internal)

add_library(attentile SHARED)
add_library(attentile::attentile ALIAS attentile)
target_include_directories(attentile INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(attentile PRIVATE attentile_api)
# The C++ runtime is linked in and hidden, so it cannot clash with the host program's. The library
# is never unloaded, because its worker threads outlive any call.
target_link_options(attentile PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map
  LINKER:--no-undefined LINKER:--gc-sections LINKER:-z,nodelete)
set_target_properties(attentile PROPERTIES LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)

include(cmake/install.cmake)
add_subdirectory(bindings/torch)
add_subdirectory(bindings/jax)

if(ATTENTILE_TESTS)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  add_subdirectory(examples)
  add_subdirectory(bindings/julia/benchmark)
endif()
