# Read by find_package(spanwise). Defines spanwise::spanwise.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(PkgConfig)
pkg_check_modules(PCRE2 REQUIRED QUIET IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED QUIET IMPORTED_TARGET libutf8proc)
pkg_check_modules(SQLITE REQUIRED QUIET IMPORTED_TARGET sqlite3)
include(${CMAKE_CURRENT_LIST_DIR}/spanwise-targets.cmake)
