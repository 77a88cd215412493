option(ATTENTILE_CUDA_DEVELOPMENT "Compile for Hopper cards alone, and without float16" OFF)
set(ATTENTILE_CUDA_PORTABLE_CODE "sm_80,sm_90,compute_80" CACHE STRING
  "What the portable kernels are compiled to. Other cards compile the PTX on first use.")
set(portable_code ${ATTENTILE_CUDA_PORTABLE_CODE})
if(ATTENTILE_CUDA_DEVELOPMENT)
  set(portable_code sm_90)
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
    set_property(TARGET ${name} PROPERTY CUDA_COMPILER_LAUNCHER
      sh ${PROJECT_SOURCE_DIR}/cmake/fail_on_slow_code.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
  target_sources(attentile_internal PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

attentile_add_kernels(attentile_hopper_kernels compute_90a sm_90a ${hopper_sources})
attentile_add_kernels(attentile_portable_kernels compute_80 ${portable_code} ${portable_sources})

target_sources(attentile_internal PRIVATE ${gpu_host_sources})
target_link_libraries(attentile_internal PUBLIC CUDA::cudart_static)
