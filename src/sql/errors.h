#pragma once

#include <duckdb/common/exception.hpp>
#include <duckdb/common/exception/binder_exception.hpp>
#include <string>

#include "base/error.h"
#include "sql/host.h"

namespace spanwise {

// Calls `body`, and turns our exceptions into DuckDB's: an Error becomes a `Failure`.
template <class Failure, class Body>
auto Translating(const Body& body) {
  try {
    return body();
  } catch (const Error& error) {
    throw Failure(std::string(error.what()));
  } catch (const Host::Interrupted&) {
    throw duckdb::InterruptException();
  }
}

}  // namespace spanwise
