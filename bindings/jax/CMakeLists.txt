# libattentile_jax.so: XLA's custom calls over the C ABI. It builds without JAX.
add_library(attentile_jax MODULE handler.cpp)
target_link_libraries(attentile_jax PRIVATE attentile attentile_warnings)
target_link_options(attentile_jax PRIVATE LINKER:--no-undefined LINKER:-z,nodelete)
set_target_properties(attentile_jax PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY $<TARGET_FILE_DIR:attentile> INSTALL_RPATH $ORIGIN)
if(SKBUILD)
  install(TARGETS attentile_jax LIBRARY DESTINATION attentile)
endif()
