option(ATTENTILE_CUDA_DEVELOPMENT "Compile for Hopper cards alone, and without float16" OFF)

string(REPLACE ";" "," cards "${ATTENTILE_CUDA_CARDS}")
if(ATTENTILE_CUDA_DEVELOPMENT)
  set(cards 90)
elseif(cards STREQUAL "native")
  execute_process(COMMAND ${find_cuda} cards OUTPUT_VARIABLE cards OUTPUT_STRIP_TRAILING_WHITESPACE)
elseif(NOT cards MATCHES "^(all|(8|9|1[0-9])[0-9](,(8|9|1[0-9])[0-9])*)$")
  message(FATAL_ERROR "ATTENTILE_CUDA_CARDS is \"${cards}\"; expected native, all, or compute "
    "capabilities from 80 on, such as 80,90")
endif()
if(cards MATCHES "^(all)?$")
  set(cards 80,90,100,120)
endif()

# Machine code for the cards that nvcc knows, and PTX, which the driver compiles for any other.
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known_code)
string(REPLACE "," "|" card_pattern "${cards}")
string(REGEX MATCHALL "sm_(${card_pattern})\n" portable_code "${known_code}")
list(TRANSFORM portable_code STRIP)
if(NOT ATTENTILE_CUDA_DEVELOPMENT)
  list(APPEND portable_code compute_80)
endif()
list(JOIN portable_code "," portable_code)
if(ATTENTILE_CUDA_PORTABLE_CODE AND NOT ATTENTILE_CUDA_DEVELOPMENT)
  set(portable_code ${ATTENTILE_CUDA_PORTABLE_CODE})
endif()

function(attentile_add_kernels name architecture code)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(${name} PRIVATE --gpu-architecture=${architecture} --gpu-code=${code}
    -Xfatbin=-compress-all --expt-relaxed-constexpr)
  target_compile_definitions(${name} PRIVATE
    $<$<CONFIG:Debug>:ATTENTILE_TRAP_DEADLOCKS>
    $<$<BOOL:${ATTENTILE_CUDA_DEVELOPMENT}>:ATTENTILE_ONLY_BFLOAT16>)
  if(ATTENTILE_WERROR)
    target_compile_options(${name} PRIVATE
      -Werror=all-warnings -Xcompiler=-Wall,-Wextra,-Werror -Xptxas=-v)
    # nvcc 12.9 calls a variable unused if only a discarded branch uses it.
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
      target_compile_options(${name} PRIVATE --diag-suppress=177)
    endif()
  endif()
  if(ATTENTILE_WERROR OR NOT CMAKE_BUILD_TYPE STREQUAL "Debug")
    set_property(TARGET ${name} PROPERTY CUDA_COMPILER_LAUNCHER
      sh ${PROJECT_SOURCE_DIR}/cmake/fail_on_slow_code.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
  target_sources(attentile_internal PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

attentile_add_kernels(attentile_hopper_kernels compute_90a sm_90a ${hopper_sources})
attentile_add_kernels(attentile_portable_kernels compute_80 ${portable_code} ${portable_sources})
if(cards MATCHES "90")
  set(gpu_code ${portable_code},sm_90a)
else()
  set(gpu_code ${portable_code})
  target_compile_definitions(attentile_hopper_kernels PRIVATE ATTENTILE_WITHOUT_KERNELS)
  target_compile_options(attentile_hopper_kernels PRIVATE -w)  # about all that is then unused
endif()
message(STATUS "attentile: building for ${gpu_code} with ${CMAKE_CUDA_COMPILER}")
set_source_files_properties(${source_root}/base/cuda/runtime/device.cpp
  PROPERTIES COMPILE_DEFINITIONS ATTENTILE_GPU_CODE="${gpu_code}")

target_sources(attentile_internal PRIVATE ${gpu_host_sources})
target_include_directories(attentile_internal SYSTEM PUBLIC ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
