#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "base/stopwatch.h"
#include "span/span_engine.h"

namespace spanwise {

// A query that is ready to run.
struct Statement {
  std::shared_ptr<const PreparedQuery> query;
  // spnl reads the answer to a map as a text completion.
  bool is_map = false;
  // That of its outermost call.
  std::string model;
  // About what it takes in memory.
  size_t bytes = 0;
};

// One key's prepared statements. Safe to share between threads.
class Statements {
 public:
  static constexpr size_t kMostBytes = 256'000'000;

  // One that goes unused for `life_seconds` has expired.
  Statements(size_t most, double life_seconds) : most_(most), life_seconds_(life_seconds) {}

  // Each throws a Refusal: if there is no room, or no such statement.
  void CheckRoom(const Statement& statement);
  // Returns its id.
  std::string Add(Statement statement);
  Statement Find(std::string_view id);
  void Drop(std::string_view id);

  void DropExpired();
  // How many are in memory.
  size_t size() const;

 private:
  struct Entry {
    Statement statement;
    Stopwatch since_use;
  };
  using Entries = std::map<std::string, Entry, std::less<>>;

  Entries::iterator Locate(std::string_view id);

  const size_t most_;
  const double life_seconds_;
  mutable std::recursive_mutex mutex_;
  Entries entries_;
};

// `prefix` and 32 random hex digits.
std::string NewId(std::string_view prefix);

}  // namespace spanwise
