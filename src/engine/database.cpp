#include "engine/database.h"

#include <fcntl.h>
#include <sqlite3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <thread>

#include "base/error.h"
#include "base/stopwatch.h"

namespace spanwise {
namespace {

constexpr double kPatienceSeconds = 120;
constexpr const char* kLockFile = "answers.lock";
// Whoever has the database open has a shared lock on it.
constexpr int64_t kOpenByte = 0;

flock ByteAt(int64_t number) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = number, .l_len = 1};
}

}  // namespace

struct Database::Handles {
  ~Handles() {
    for (const auto& [_, statement] : statements) sqlite3_finalize(statement);
    sqlite3_close(connection);
    if (locks >= 0) close(locks);
  }

  int locks = -1;
  sqlite3* connection = nullptr;
  std::map<const char*, sqlite3_stmt*> statements;
};

int64_t Database::Row::Number(int column) const { return sqlite3_column_int64(statement_, column); }

Database::Bytes Database::Row::Blob(int column) const {
  return {static_cast<const std::byte*>(sqlite3_column_blob(statement_, column)),
          static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

std::filesystem::path Database::FileIn(const std::filesystem::path& folder) {
  return folder / "answers.sqlite";
}

bool Database::Remove(const std::filesystem::path& folder) {
  Handles handles;
  handles.locks = open((folder / kLockFile).c_str(), O_RDWR | O_CLOEXEC);
  const flock alone = ByteAt(kOpenByte);
  if (fcntl(handles.locks, F_OFD_SETLK, &alone) != 0) return false;
  // A log that outlived its database would be taken for the next one's.
  for (const char* ending : {"-wal", "-shm", ""}) {
    const std::string file = FileIn(folder).string() + ending;
    if (unlink(file.c_str()) != 0 && errno != ENOENT)
      throw Error("Cannot remove ", file, ": ", std::strerror(errno), ".");
  }
  return true;
}

Database::Database(const std::filesystem::path& folder, Poll poll)
    : folder_(folder), poll_(std::move(poll)), handles_(std::make_unique<Handles>()) {
  std::error_code failure;
  if (std::filesystem::create_directories(folder, failure)) chmod(folder.c_str(), S_IRWXU);
  if (failure) Fail(failure.message());
  constexpr mode_t kPrivate = S_IRUSR | S_IWUSR;
  handles_->locks = open((folder / kLockFile).c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kPrivate);
  flock shared = ByteAt(kOpenByte);
  shared.l_type = F_RDLCK;
  if (handles_->locks < 0 || fcntl(handles_->locks, F_OFD_SETLKW, &shared) != 0)
    Fail(std::strerror(errno));
  // SQLite would let others read it. Opening and closing it here would release this process's
  // locks.
  const std::filesystem::path file = std::filesystem::absolute(FileIn(folder));
  if (mknod(file.c_str(), S_IFREG | kPrivate, 0) != 0 && errno != EEXIST)
    Fail(std::strerror(errno));
  Check(sqlite3_open_v2(file.c_str(), &handles_->connection, SQLITE_OPEN_READWRITE, nullptr));
}

Database::~Database() = default;

void Database::Run(const char* sql, std::initializer_list<Parameter> parameters,
                   const std::function<bool(const Row&)>& visit) {
  const auto patiently = [&](const auto& attempt) {
    for (const Stopwatch watch;; poll_()) {
      const int status = attempt();
      if (status != SQLITE_BUSY || watch.Seconds() > kPatienceSeconds) return status;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  };
  sqlite3_stmt*& statement = handles_->statements[sql];
  if (statement == nullptr) {
    Check(patiently(
        [&] { return sqlite3_prepare_v2(handles_->connection, sql, -1, &statement, nullptr); }));
  }
  const std::unique_ptr<sqlite3_stmt, int (*)(sqlite3_stmt*)> resetter(statement, sqlite3_reset);
  for (int index = 1; const Parameter& parameter : parameters) {
    const Bytes* bytes = std::get_if<Bytes>(&parameter);
    Check(bytes ? sqlite3_bind_blob64(statement, index++, bytes->data(), bytes->size(), nullptr)
                : sqlite3_bind_int64(statement, index++, std::get<int64_t>(parameter)));
  }
  while (true) {
    const int status = patiently([&] { return sqlite3_step(statement); });
    if (status != SQLITE_ROW) return Check(status);
    if (visit && !visit(Row(statement))) return;
  }
}

int64_t Database::Number(const char* sql, std::initializer_list<Parameter> parameters) {
  int64_t number = 0;
  Run(sql, parameters, [&](const Row& row) {
    number = row.Number(0);
    return true;
  });
  return number;
}

void Database::Transact(const std::function<void()>& body) {
  Run("BEGIN IMMEDIATE");
  try {
    body();
    Run("COMMIT");
  } catch (...) {
    sqlite3_exec(handles_->connection, "ROLLBACK", nullptr, nullptr, nullptr);
    throw;
  }
}

void Database::Lock(int64_t number) {
  const flock byte = ByteAt(number);
  if (fcntl(handles_->locks, F_OFD_SETLK, &byte) != 0) Fail(std::strerror(errno));
}

bool Database::IsLockedElsewhere(int64_t number) const {
  flock byte = ByteAt(number);
  if (fcntl(handles_->locks, F_OFD_GETLK, &byte) != 0) Fail(std::strerror(errno));
  return byte.l_type != F_UNLCK;
}

void Database::Check(int status) const {
  if (status == SQLITE_OK || status == SQLITE_DONE) return;
  if (status == SQLITE_CORRUPT || status == SQLITE_NOTADB) {
    throw Error("The answer store ", FileIn(folder_).string(),
                " is damaged. To go on, run spanwise cache clear.");
  }
  const int system = sqlite3_system_errno(handles_->connection);
  const bool from_system = (status == SQLITE_IOERR || status == SQLITE_CANTOPEN) && system != 0;
  Fail(from_system ? std::strerror(system) : sqlite3_errstr(status));
}

void Database::Fail(std::string_view cause) const {
  throw Error("Cannot store answers in ", folder_.string(), ": ", cause,
              ". Set cache_dir to another folder, or store_answers to none.");
}

}  // namespace spanwise
