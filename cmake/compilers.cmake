# Settings for every target, and attentile_warnings, which each of the project's own targets links.

if((CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
   OR (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14))
  message(FATAL_ERROR "attentile needs GCC 11 or Clang 14, or later, and ${CMAKE_CXX_COMPILER} is "
    "version ${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer compiler.")
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(Threads REQUIRED)

find_program(ATTENTILE_CCACHE ccache)
foreach(language CXX CUDA)
  if(ATTENTILE_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    set(CMAKE_${language}_COMPILER_LAUNCHER ${ATTENTILE_CCACHE})
  endif()
endforeach()

if(ATTENTILE_SANITIZE)
  set(checks -fsanitize=${ATTENTILE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:${checks}>")
  add_link_options(-fsanitize=${ATTENTILE_SANITIZE})
endif()

set(warnings -Wall -Wextra -Wpedantic -Wshadow)
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  # GCC 12's std::stable_sort calls a deprecated function.
  list(APPEND warnings -Wno-deprecated-declarations)
endif()
if(ATTENTILE_WERROR)
  list(APPEND warnings -Werror)
endif()
add_library(attentile_warnings INTERFACE)
target_compile_options(attentile_warnings INTERFACE "$<$<COMPILE_LANGUAGE:C,CXX>:${warnings}>")
