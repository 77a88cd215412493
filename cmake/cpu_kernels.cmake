# The kernels are built once for each instruction set, in a namespace of that name. On AArch64 the
# baseline is NEON.
set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  list(APPEND instruction_sets avx2 avx512)
endif()
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

# -O2 in every build type: the loops are unrolled by hand, and simd/vector.hpp relies on inlining.
# With sanitizers that takes minutes, and a program that runs where it is built can do without.
if(NOT ATTENTILE_SANITIZE)
  set(optimization -O2)
  # From GCC 12 on, -O2 implies these.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
    list(APPEND optimization -ftree-vectorize -fvect-cost-model=very-cheap)
  endif()
endif()

foreach(isa IN LISTS instruction_sets)
  add_library(attentile_cpu_${isa} OBJECT ${cpu_kernel_sources})
  target_compile_definitions(attentile_cpu_${isa} PRIVATE ATTENTILE_ISA=${isa})
  target_compile_options(attentile_cpu_${isa} PRIVATE ${${isa}_flags} ${optimization} -ffp-contract=off)
  target_include_directories(attentile_cpu_${isa} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(attentile_cpu_${isa} PRIVATE attentile_warnings)
  target_sources(attentile_internal PRIVATE $<TARGET_OBJECTS:attentile_cpu_${isa}>)
  if(ATTENTILE_TESTS AND NOT isa STREQUAL baseline)
    add_test(NAME cpu_symbols_${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
      "-DOBJECTS=$<TARGET_OBJECTS:attentile_cpu_${isa}>"
      -P ${PROJECT_SOURCE_DIR}/tests/cpp/cpu_symbols.cmake)
  endif()
endforeach()
