if(CMAKE_CROSSCOMPILING)
  # Debian has no GoogleTest for the cross compiler, but ships its sources.
  set(ATTENTILE_GTEST_SOURCES /usr/src/googletest/googletest CACHE PATH "GoogleTest's sources")
  add_library(gtest_main STATIC
    ${ATTENTILE_GTEST_SOURCES}/src/gtest-all.cc ${ATTENTILE_GTEST_SOURCES}/src/gtest_main.cc)
  target_include_directories(gtest_main SYSTEM
    PUBLIC ${ATTENTILE_GTEST_SOURCES}/include PRIVATE ${ATTENTILE_GTEST_SOURCES})
  target_compile_options(gtest_main PRIVATE -O0)
  add_library(GTest::gtest_main ALIAS gtest_main)
else()
  find_package(GTest REQUIRED)
endif()

# The oracles are here, and in a build without optimisation they would take most of the time.
file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(attentile_test_support STATIC ${support_sources})
target_include_directories(attentile_test_support PUBLIC .)
target_link_libraries(attentile_test_support
  PRIVATE attentile_internal attentile_warnings GTest::gtest_main)
target_compile_options(attentile_test_support PRIVATE -O2)

# One program that needs only the C library, so it can be copied to a machine with a GPU.
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(attentile_tests ${test_sources})
target_link_libraries(attentile_tests
  PRIVATE attentile_api attentile_calls attentile_test_support attentile_warnings GTest::gtest_main)
target_link_options(attentile_tests PRIVATE -static-libstdc++ -static-libgcc
  LINKER:--wrap=malloc,--wrap=_Znwm)  # for robustness_test.cpp
# GoogleTest's macros are slow to optimise, and the time goes into the library anyway.
target_compile_options(attentile_tests PRIVATE -O0)
# Reading these is most of the work of compiling a test.
target_precompile_headers(attentile_tests PRIVATE <gtest/gtest.h>
  <algorithm> <array> <chrono> <cmath> <functional> <numeric> <random> <ranges> <span> <thread>)
add_test(NAME googletest COMMAND attentile_tests --gtest_brief=1)

add_test(NAME exported_symbols COMMAND ${CMAKE_COMMAND} -DLIBRARY=$<TARGET_FILE:attentile>
  -DNM=${CMAKE_NM} -DREADELF=${CMAKE_READELF} -P ${CMAKE_CURRENT_SOURCE_DIR}/exported_symbols.cmake)
