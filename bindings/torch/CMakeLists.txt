# libattentile_torch.so: PyTorch's operators over the C ABI. It builds without PyTorch.
file(GLOB binding_sources CONFIGURE_DEPENDS *.cpp)
add_library(attentile_torch MODULE ${binding_sources})
# It shares the C++ runtime with PyTorch, which catches its exceptions and frees what it allocates.
# To load beside the runtime of manylinux_2_28, it must not use string streams or std::exception_ptr.
target_link_libraries(attentile_torch PRIVATE attentile attentile_warnings ${CMAKE_DL_LIBS})
target_link_options(attentile_torch PRIVATE LINKER:--no-undefined LINKER:-z,nodelete)
set_target_properties(attentile_torch PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY $<TARGET_FILE_DIR:attentile> INSTALL_RPATH $ORIGIN)
if(SKBUILD)
  install(TARGETS attentile_torch LIBRARY DESTINATION attentile)
endif()
