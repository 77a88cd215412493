# Turns ATTENTILE_CUDA into ATTENTILE_WITH_CUDA, and enables the CUDA language if that is true.

set(find_cuda bash ${PROJECT_SOURCE_DIR}/scripts/find-cuda.sh)
set(nvcc "")
if(ATTENTILE_CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(named_nvcc CUDACXX=${CMAKE_CUDA_COMPILER})
  endif()
  execute_process(COMMAND ${CMAKE_COMMAND} -E env ${named_nvcc} ATTENTILE_CUDA=${ATTENTILE_CUDA}
    "ATTENTILE_CUDA_CARDS=${ATTENTILE_CUDA_CARDS}" ${find_cuda} nvcc
    OUTPUT_VARIABLE nvcc OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_VARIABLE why RESULT_VARIABLE failed)
  if(failed)
    if(ATTENTILE_CUDA STREQUAL "AUTO")
      unset(ATTENTILE_CUDA CACHE)  # so that the next attempt reads the environment again
    endif()
    message(FATAL_ERROR "${why}")
  endif()
endif()
if(NOT nvcc)
  message(STATUS "attentile: building for the CPU only")
  set(ATTENTILE_WITH_CUDA OFF)
  return()
endif()

set(ATTENTILE_WITH_CUDA ON)
set(CMAKE_CUDA_COMPILER ${nvcc} CACHE FILEPATH "The CUDA compiler" FORCE)

# nvcc would use the g++ on the PATH, which may be too old for C++20. It refuses most Clangs.
find_program(default_gxx g++ NO_CACHE)
file(REAL_PATH "${default_gxx}" default_gxx)
file(REAL_PATH ${CMAKE_CXX_COMPILER} chosen_cxx)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT chosen_cxx STREQUAL default_gxx
   AND NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
endif()

# NVIDIA's wheels hold no links, and so no lib64, where their nvcc looks for the runtime.
cmake_path(SET libraries NORMALIZE ${nvcc}/../../lib)
if(EXISTS ${libraries}/libcudart_static.a AND NOT EXISTS ${libraries}/libcudart.so)
  set(ENV{LIBRARY_PATH} "${libraries}:$ENV{LIBRARY_PATH}")
endif()

enable_language(CUDA)
# This links nvcc's own runtime. FindCUDAToolkit can find that of another toolkit first.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
# Debian 12's CMake, 3.25.1, is one patch release short of knowing nvcc's flag for C++20.
if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
