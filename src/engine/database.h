#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <initializer_list>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <variant>

#include "base/poll.h"

struct sqlite3;
struct sqlite3_stmt;

namespace spanwise {

// The SQLite file of the answer store, private to its user, and the lock file beside it.
// For one thread at a time.
class Database {
 public:
  using Bytes = std::span<const std::byte>;
  using Parameter = std::variant<int64_t, Bytes>;

  // Valid during the call that it is given to.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Number(int column) const;
    Bytes Blob(int column) const;

   private:
    sqlite3_stmt* statement_;
  };

  static std::filesystem::path FileIn(const std::filesystem::path& folder);

  // Removes the files, which needs no room on the disk, unless they are open anywhere. Returns
  // whether it did.
  static bool Remove(const std::filesystem::path& folder);

  // Polls while another process writes.
  Database(const std::filesystem::path& folder, Poll poll);
  ~Database();

  // `sql` must be a literal. Stops early if `visit` returns false.
  void Run(const char* sql, std::initializer_list<Parameter> parameters = {},
           const std::function<bool(const Row&)>& visit = {});
  // The first column of the last row.
  int64_t Number(const char* sql, std::initializer_list<Parameter> parameters = {});
  void Transact(const std::function<void()>& body);

  // `number` is from 1 up. A lock is held until this object or its process ends.
  void Lock(int64_t number);
  bool IsLockedElsewhere(int64_t number) const;

  [[noreturn]] void Fail(std::string_view cause) const;

 private:
  struct Handles;
  void Check(int status) const;

  const std::filesystem::path folder_;
  const Poll poll_;
  const std::unique_ptr<Handles> handles_;
};

}  // namespace spanwise
