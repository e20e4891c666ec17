cmake_minimum_required(VERSION 3.26)
project(xla_data LANGUAGES CXX)

find_package(Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module
  OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

# No -march flag: each SIMD kernel names its own target and is chosen at run time.
set(native xla_data/_native/src)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${native}/*.cpp)
nanobind_add_module(_core STABLE_ABI FREE_THREADED NOMINSIZE NB_DOMAIN xla_data ${sources})
target_include_directories(_core PRIVATE ${native})
target_compile_features(_core PRIVATE cxx_std_20)
# Fused multiplies would make pixels differ between processors.
target_compile_options(_core PRIVATE -ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers)
install(TARGETS _core LIBRARY DESTINATION xla_data/_native)
