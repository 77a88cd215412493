# Sorts the files under src/ by how they are compiled. A file's folder and name decide:
#
#   api.cpp, and base/api/                      the C ABI
#   cpu/*kernels.cpp                            once for each instruction set
#   hopper/*.cu, and *_wgmma.cu                 for sm_90a alone
#   any other .cu                               for every card
#   .cpp in cuda, gpu, portable, hopper, decode only in a build with CUDA
#   any other .cpp                              always

cmake_path(SET source_root NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../src)
file(GLOB_RECURSE common_sources CONFIGURE_DEPENDS RELATIVE ${source_root}
  ${source_root}/*.cpp ${source_root}/*.cu)

macro(attentile_take_sources name pattern)
  set(${name} ${common_sources})
  list(FILTER ${name} INCLUDE REGEX "${pattern}")
  list(FILTER common_sources EXCLUDE REGEX "${pattern}")
  list(TRANSFORM ${name} PREPEND ${source_root}/)
endmacro()

attentile_take_sources(api_sources "/api[./]")
attentile_take_sources(cpu_kernel_sources "/cpu/.*kernels[.]cpp$")
attentile_take_sources(hopper_sources "(/hopper/.*|_wgmma)[.]cu$")
attentile_take_sources(portable_sources "[.]cu$")
attentile_take_sources(gpu_host_sources "/(cuda|gpu|portable|hopper|decode)/")
list(TRANSFORM common_sources PREPEND ${source_root}/)
