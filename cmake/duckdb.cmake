# DuckDB's headers, from its source distribution. pip fetches that from whichever index it is set to
# use, once for each user. DuckDB itself is never compiled: its wheel hosts the extension.
set(DUCKDB_VERSION 2.0.1)
set(duckdb_sha256 5b3f493140e35b75298ee0fc606d98e3065e8601e64fe81b09326de7a6fd68e0)

if(DEFINED ENV{XDG_CACHE_HOME})
  set(user_cache $ENV{XDG_CACHE_HOME})
elseif(IS_DIRECTORY "$ENV{HOME}")
  set(user_cache $ENV{HOME}/.cache)
else()
  set(user_cache ${PROJECT_BINARY_DIR})
endif()
set(SPANWISE_DOWNLOADS ${user_cache}/spanwise-build CACHE PATH
  "Where duckdb-${DUCKDB_VERSION}.tar.gz is kept. Put it there to build without a network.")

set(duckdb_name duckdb-${DUCKDB_VERSION})
set(duckdb_root ${SPANWISE_DOWNLOADS}/${duckdb_name})
set(duckdb_folders src/include third_party/utf8proc/include)
list(TRANSFORM duckdb_folders PREPEND ${duckdb_root}/ OUTPUT_VARIABLE DUCKDB_INCLUDE)

file(LOCK ${SPANWISE_DOWNLOADS} DIRECTORY)
if(NOT EXISTS ${duckdb_root})
  set(archive ${SPANWISE_DOWNLOADS}/${duckdb_name}.tar.gz)
  set(scratch ${SPANWISE_DOWNLOADS}/scratch)
  file(REMOVE_RECURSE ${scratch})
  if(NOT EXISTS ${archive})
    message(STATUS "Fetching DuckDB ${DUCKDB_VERSION}'s headers")
    file(WRITE ${scratch}/requirements.txt
      "duckdb==${DUCKDB_VERSION} --hash=sha256:${duckdb_sha256}\n")
    # pip reads the archive's metadata with scikit-build-core, which this build already has.
    # That compiles nothing, so our CMake will do, though DuckDB asks for a newer one.
    execute_process(
      COMMAND ${CMAKE_COMMAND} -E env "SKBUILD_CMAKE_VERSION=>=3.25"
        ${Python_EXECUTABLE} -m pip download --quiet --no-deps --no-build-isolation
        --no-binary duckdb --requirement ${scratch}/requirements.txt --dest ${scratch}
      COMMAND_ERROR_IS_FATAL ANY)
    file(RENAME ${scratch}/${duckdb_name}.tar.gz ${archive})
  endif()
  file(SHA256 ${archive} found_sha256)
  if(NOT found_sha256 STREQUAL duckdb_sha256)
    message(FATAL_ERROR "${archive} has the wrong checksum. Delete it and build again.")
  endif()
  set(inner ${duckdb_name}/external/duckdb)
  list(TRANSFORM duckdb_folders PREPEND ${inner}/ OUTPUT_VARIABLE headers)
  file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${scratch} PATTERNS ${headers})
  file(RENAME ${scratch}/${inner} ${duckdb_root})
  file(REMOVE_RECURSE ${scratch})
endif()
file(LOCK ${SPANWISE_DOWNLOADS} DIRECTORY RELEASE)
