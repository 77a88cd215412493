# Builds libattentile.so with its GPU kernels compiled for the host.
# See docs/internals/emulator.md.
cmake_minimum_required(VERSION 3.25)
project(attentile_emulator LANGUAGES CXX)

option(ATTENTILE_EMULATOR_ASAN "Check the kernels' accesses with AddressSanitizer" OFF)
set(CMAKE_BUILD_TYPE Release)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
find_package(CUDAToolkit REQUIRED)  # for its headers alone

cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
set(ATTENTILE_CUDA OFF CACHE STRING "" FORCE)
add_subdirectory(${root} library)
include(${root}/cmake/sources.cmake)
if(ATTENTILE_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${ATTENTILE_CCACHE})
endif()
target_compile_definitions(attentile_internal PUBLIC ATTENTILE_WITH_CUDA)

function(add_emulated_objects name)
  add_library(${name} OBJECT ${ARGN})
  # include/base/cuda/ptx comes first, and so stands in for src/base/cuda/ptx.
  target_include_directories(${name} PRIVATE include ${root}/src ${root}/include)
  target_include_directories(${name} SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  if(ATTENTILE_EMULATOR_ASAN)
    # The sanitizer does not know the fibers' stacks.
    target_compile_options(${name} PRIVATE -g1 -fsanitize=address --param=asan-stack=0)
  endif()
endfunction()
if(ATTENTILE_EMULATOR_ASAN)
  target_link_options(attentile PRIVATE -fsanitize=address)
endif()

file(GLOB machine_sources CONFIGURE_DEPENDS *.cpp)
add_emulated_objects(machine ${machine_sources})
target_compile_options(machine PRIVATE -march=native)
target_link_libraries(machine PRIVATE attentile_warnings)

add_emulated_objects(host_code ${gpu_host_sources})
target_compile_options(host_code PRIVATE -O1)
set_source_files_properties(${source_root}/base/cuda/runtime/device.cpp
  PROPERTIES COMPILE_DEFINITIONS ATTENTILE_GPU_CODE="sm_90,sm_90a")

set_source_files_properties(${portable_sources} ${hopper_sources} PROPERTIES LANGUAGE CXX)
add_emulated_objects(portable_kernels ${portable_sources})
add_emulated_objects(hopper_kernels ${hopper_sources})
foreach(kernels portable_kernels hopper_kernels)
  target_compile_options(${kernels} PRIVATE "SHELL:-include emulator/cuda_language.hpp" -w -Og
    -fno-strict-aliasing -fno-extern-tls-init -fsanitize=alignment)
endforeach()
target_compile_definitions(portable_kernels PRIVATE __CUDA_ARCH__=800)
target_compile_definitions(hopper_kernels PRIVATE __CUDA_ARCH__=900 __CUDA_ARCH_FEAT_SM90_ALL)

# Inline device functions have one body for Hopper and another for the rest, which nvcc never links
# together. Here the Hopper objects become one, whose copies are private.
set(hopper_object ${PROJECT_BINARY_DIR}/hopper_kernels.o)
add_custom_command(OUTPUT ${hopper_object} DEPENDS $<TARGET_OBJECTS:hopper_kernels>
  COMMAND sh ${PROJECT_SOURCE_DIR}/link_privately.sh ${hopper_object} $<TARGET_OBJECTS:hopper_kernels>
  COMMAND_EXPAND_LISTS)
add_library(private_hopper_kernels STATIC ${hopper_object})
set_target_properties(private_hopper_kernels PROPERTIES LINKER_LANGUAGE CXX)
target_compile_options(hopper_kernels PRIVATE -fno-gnu-unique)
target_link_libraries(attentile PRIVATE $<LINK_LIBRARY:WHOLE_ARCHIVE,private_hopper_kernels>)
target_sources(attentile PRIVATE
  $<TARGET_OBJECTS:machine> $<TARGET_OBJECTS:host_code> $<TARGET_OBJECTS:portable_kernels>)
