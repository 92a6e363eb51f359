# The two shared libraries in the wheel. Each holds its own copy of the layers that it uses.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
include(cmake/duckdb.cmake)

# A wheel should need few of the system's libraries. An archive that is linked first answers
# the symbols, and --as-needed then drops the shared library. Not every system builds its archives
# fit for a shared object, so each is tried.
include(CheckCXXSourceCompiles)
set(archives)
foreach(library pcre2-8 utf8proc sqlite3)
  find_library(${library}_archive lib${library}.a)
  if(${library}_archive)
    set(whole -Wl,--whole-archive ${${library}_archive} -Wl,--no-whole-archive)
    set(CMAKE_REQUIRED_LIBRARIES -shared -Wl,--exclude-libs,ALL ${whole})
    string(MAKE_C_IDENTIFIER ${library}_links_statically fits)
    check_cxx_source_compiles("int main() {}" ${fits})
    unset(CMAKE_REQUIRED_LIBRARIES)
    if(${fits})
      list(APPEND archives ${whole})
    endif()
  endif()
endforeach()

# Two copies of SQLite in one process do not see each other's locks, and so damage a file that both
# write. The modules therefore use the system's, as Python does.
set(module_archives ${archives})
list(FILTER module_archives EXCLUDE REGEX "libsqlite3[.]a$")

function(spanwise_module target)
  target_link_libraries(${target} PRIVATE ${module_archives} ${ARGN})
  target_link_options(${target} PRIVATE LINKER:--as-needed LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

get_directory_property(layers SPANWISE_LAYERS)
list(TRANSFORM layers PREPEND spanwise_)
file(GLOB python_sources CONFIGURE_DEPENDS src/python/*.cpp)
nanobind_add_module(spanwise_python NB_DOMAIN spanwise NB_SUPPRESS_WARNINGS ${python_sources})
spanwise_module(spanwise_python ${layers})
set_target_properties(spanwise_python PROPERTIES OUTPUT_NAME _core)
target_compile_definitions(spanwise_python PRIVATE SPANWISE_VERSION="${PROJECT_VERSION}")
install(TARGETS spanwise_python DESTINATION spanwise COMPONENT python EXCLUDE_FROM_ALL)

# One translation unit, because DuckDB's headers take most of the time.
file(GLOB_RECURSE sql_sources CONFIGURE_DEPENDS src/sql/*.cpp)
add_library(spanwise_sql MODULE ${sql_sources})
spanwise_module(spanwise_sql spanwise_span nlohmann_json::nlohmann_json)
target_include_directories(spanwise_sql SYSTEM PRIVATE ${DUCKDB_INCLUDE})
# NDEBUG as in DuckDB's wheel, so that its inline functions agree with it.
target_compile_definitions(spanwise_sql PRIVATE NDEBUG)
set_target_properties(spanwise_sql PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
  PREFIX "" OUTPUT_NAME spanwise SUFFIX .duckdb_extension)
add_custom_command(TARGET spanwise_sql POST_BUILD
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/cmake/append_footer.py
    $<TARGET_FILE:spanwise_sql> ${PROJECT_VERSION} ${DUCKDB_VERSION})
# As a file, since stripping would cut the footer off.
install(FILES $<TARGET_FILE:spanwise_sql> DESTINATION spanwise COMPONENT python EXCLUDE_FROM_ALL)
