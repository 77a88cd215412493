# Fails if the OBJECTS built for instruction set ISA define code that another build might define
# too. See simd/vector.hpp.
execute_process(COMMAND ${NM} --defined-only --extern-only ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [TW] [^\n]+" functions "${symbols}")
if(NOT functions)
  message(FATAL_ERROR "found no functions in ${OBJECTS}")
endif()
string(LENGTH ${ISA} length)
list(FILTER functions EXCLUDE REGEX "${length}${ISA}|__clang_call_terminate")
if(functions)
  message(FATAL_ERROR "functions outside the namespace ${ISA}: ${functions}")
endif()
