// A job's rows hold every answer that it has used, those found in other jobs' rows too. So dropping
// one job never takes anything from another.
#include "engine/answer_store.h"

#include <algorithm>
#include <cstring>
#include <ctime>
#include <limits>
#include <unordered_set>

#include "base/error.h"
#include "engine/database.h"

namespace spanwise {
namespace {

constexpr int64_t kFormatVersion = 2;
// The job of answers that stay for good.
constexpr int64_t kKept = 0;
constexpr int64_t kWeek = 7 * 24 * 3600;
constexpr int64_t kAnyTime = std::numeric_limits<int64_t>::max();

int64_t Now() { return std::time(nullptr); }

Database::Bytes BytesOf(const Digest& digest) { return std::as_bytes(std::span(&digest, 1)); }

std::vector<Answer> AnswersIn(Database::Bytes blob) {
  std::vector<Answer> answers(blob.size() / sizeof(Answer));
  std::ranges::copy(blob.first(answers.size() * sizeof(Answer)),
                    reinterpret_cast<std::byte*>(answers.data()));
  return answers;
}

void SetUp(Database& database) {
  const auto version = [&] { return database.Number("PRAGMA user_version"); };
  if (version() > kFormatVersion) database.Fail("a later version of spanwise wrote the store");
  database.Run("PRAGMA synchronous = NORMAL");
  if (version() == kFormatVersion) return;
  database.Run("PRAGMA auto_vacuum = FULL");
  database.Run("PRAGMA journal_mode = WAL");
  database.Transact([&] {
    if (version() != 0) return;
    database.Run("CREATE TABLE jobs(id INTEGER PRIMARY KEY AUTOINCREMENT, written INTEGER)");
    database.Run("CREATE TABLE answers(document BLOB, job INTEGER, scores BLOB)");
    database.Run("CREATE INDEX by_document ON answers(document)");
    database.Run("CREATE INDEX by_job ON answers(job)");
    database.Run("PRAGMA user_version = 1");
  });
  database.Transact([&] {
    if (version() != 1) return;
    database.Run("CREATE TABLE results(key BLOB, job INTEGER, result BLOB, PRIMARY KEY(key, job))");
    database.Run("CREATE INDEX results_by_job ON results(job)");
    database.Run("PRAGMA user_version = 2");
  });
}

}  // namespace

AnswerStore::AnswerStore(const std::filesystem::path& folder, bool keep, const Poll& poll)
    : database_(std::make_unique<Database>(folder, poll)), keep_(keep), job_(kKept) {
  SetUp(*database_);
  database_->Transact([&] {
    for (const int64_t job : StoppedJobs(Now() - kWeek)) Drop(job);
    job_ = database_->Number("INSERT INTO jobs(written) VALUES (?) RETURNING id", {Now()});
    database_->Lock(job_);
  });
}

AnswerStore::~AnswerStore() {
  try {
    Flush();
  } catch (const std::exception&) {
    // The job has failed already, and its own error is the one to show.
  }
}

std::vector<AnswerStore::Found> AnswerStore::Read(const Digest& document) {
  std::vector<Found> found;
  database_->Run("SELECT job, scores FROM answers WHERE document = ?", {BytesOf(document)},
                 [&](const Database::Row& row) {
                   for (const Answer& answer : AnswersIn(row.Blob(1))) {
                     found.push_back({answer, row.Number(0) == job_, row.Number(0) == kKept});
                   }
                   return true;
                 });
  if (const auto waiting = waiting_.find(document); waiting != waiting_.end()) {
    for (const Answer& answer : waiting->second) found.push_back({answer, true});
  }
  return found;
}

void AnswerStore::Add(const Digest& document, const Answer& answer) {
  waiting_[document].push_back(answer);
}

std::optional<std::string> AnswerStore::ReadResult(const Digest& key) {
  std::optional<std::string> result;
  database_->Run(
      "SELECT result FROM results WHERE key = ?", {BytesOf(key)}, [&](const Database::Row& row) {
        result.emplace(reinterpret_cast<const char*>(row.Blob(0).data()), row.Blob(0).size());
        return false;
      });
  return result;
}

void AnswerStore::AddResult(const Digest& key, std::string result) {
  waiting_results_.emplace_back(key, std::move(result));
}

void AnswerStore::Flush() {
  if (waiting_.empty() && waiting_results_.empty()) return;
  database_->Transact([&] {
    for (const auto& [key, result] : waiting_results_) {
      database_->Run("INSERT OR IGNORE INTO results VALUES (?, ?, ?)",
                     {BytesOf(key), keep_ ? kKept : job_, std::as_bytes(std::span(result))});
    }
    for (const auto& [document, answers] : waiting_) {
      database_->Run("INSERT INTO answers VALUES (?, ?, ?)",
                     {BytesOf(document), keep_ ? kKept : job_, std::as_bytes(std::span(answers))});
    }
    database_->Run("UPDATE jobs SET written = ? WHERE id = ?", {Now(), job_});
  });
  waiting_.clear();
  waiting_results_.clear();
  since_flush_ = {};
}

void AnswerStore::FlushIfDue() {
  if (since_flush_.Seconds() > 0.01) Flush();
}

void AnswerStore::Succeed() {
  Flush();
  std::vector<int64_t> done = {job_};
  std::ranges::copy_if(StoppedJobs(kAnyTime), std::back_inserter(done),
                       [&](int64_t job) { return Covers(job); });
  database_->Transact([&] {
    for (const int64_t job : done) Drop(job);
  });
}

std::vector<int64_t> AnswerStore::StoppedJobs(int64_t before) {
  std::vector<int64_t> jobs;
  database_->Run("SELECT id FROM jobs WHERE written < ? AND id != ?", {before, job_},
                 [&](const Database::Row& row) {
                   if (!database_->IsLockedElsewhere(row.Number(0))) jobs.push_back(row.Number(0));
                   return true;
                 });
  return jobs;
}

// Whether each answer of `job` is one of this job's too, or is kept for good.
bool AnswerStore::Covers(int64_t job) {
  const char* lacking =
      "SELECT count(*) FROM results r WHERE job = ? AND NOT EXISTS "
      "(SELECT 1 FROM results WHERE key = r.key AND job IN (0, ?))";
  if (database_->Number(lacking, {job, job_}) > 0) return false;
  bool covered = true;
  Digest document;
  std::unordered_set<uint64_t> questions;
  const auto check = [&](const Database::Row& row) {
    if (const Database::Bytes next = row.Blob(0); !std::ranges::equal(next, BytesOf(document))) {
      std::memcpy(&document, next.data(), std::min(next.size(), sizeof document));
      questions.clear();
      for (const Found& found : Read(document)) {
        if (found.own || found.kept) questions.insert(found.answer.question);
      }
    }
    const auto known = [&](const Answer& answer) { return questions.contains(answer.question); };
    return covered = std::ranges::all_of(AnswersIn(row.Blob(1)), known);
  };
  database_->Run("SELECT document, scores FROM answers WHERE job = ?", {job}, check);
  return covered;
}

void AnswerStore::Drop(int64_t job) {
  database_->Run("DELETE FROM answers WHERE job = ?", {job});
  database_->Run("DELETE FROM results WHERE job = ?", {job});
  database_->Run("DELETE FROM jobs WHERE id = ?", {job});
}

AnswerStore::Summary AnswerStore::Summarize(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(Database::FileIn(folder))) return {};
  Database database(folder, NeverStop);
  SetUp(database);
  const auto answers = [&](bool kept) {
    const char* sql = "SELECT sum(length(scores)) FROM answers WHERE (job = 0) = ?";
    return database.Number(sql, {int64_t{kept}}) / int64_t{sizeof(Answer)} +
           database.Number("SELECT count(*) FROM results WHERE (job = 0) = ?", {int64_t{kept}});
  };
  return {answers(true), answers(false),
          database.Number(
              "SELECT count(*) FROM (SELECT job FROM answers UNION SELECT job FROM results) "
              "WHERE job != 0"),
          database.Number("PRAGMA page_count") * database.Number("PRAGMA page_size")};
}

void AnswerStore::Clear(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(Database::FileIn(folder)) || Database::Remove(folder)) return;
  AnswerStore store(folder, false);
  store.database_->Transact([&] {
    for (const int64_t job : store.StoppedJobs(kAnyTime)) store.Drop(job);
    for (const int64_t job : {kKept, store.job_}) store.Drop(job);
  });
}

}  // namespace spanwise
