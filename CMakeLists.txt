cmake_minimum_required(VERSION 3.18...3.31)
project(shardfeed LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(SHARDFEED_SANITIZE "" CACHE STRING "Sanitizers to build with: address,undefined or thread")
if(SHARDFEED_SANITIZE)
  add_compile_options(-fsanitize=${SHARDFEED_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${SHARDFEED_SANITIZE})
endif()

# The algorithms know nothing of Python.
file(GLOB kernel_sources CONFIGURE_DEPENDS native/*/*.cpp)
list(FILTER kernel_sources EXCLUDE REGEX "/native/bindings/[^/]*$")
add_library(kernels STATIC ${kernel_sources})
set_target_properties(kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_include_directories(kernels PUBLIC native)
target_link_libraries(kernels PUBLIC Threads::Threads)
# A fused multiply-add rounds differently, and results must not depend on the machine.
target_compile_options(kernels PRIVATE -Wall -Wextra -ffp-contract=off)

file(GLOB binding_sources CONFIGURE_DEPENDS native/bindings/*.cpp)
nanobind_add_module(_native ${binding_sources})
target_link_libraries(_native PRIVATE kernels)
install(TARGETS _native LIBRARY DESTINATION shardfeed)
