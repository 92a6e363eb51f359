#include "server/statements.h"

#include "base/hash.h"
#include "server/http/refusal.h"

namespace spanwise {

void Statements::CheckRoom(const Statement& statement) {
  const std::lock_guard lock(mutex_);
  DropExpired();
  size_t bytes = statement.bytes;
  for (const auto& [_, entry] : entries_) bytes += entry.statement.bytes;
  if (entries_.size() >= most_ || bytes > kMostBytes) {
    throw Refusal(Status::kTooMany,
                  Concatenate("A key may have ", most_, " prepared statements, of ",
                              FormatBytes(kMostBytes), " in all. Delete some."),
                  "too_many_prepared");
  }
}

std::string Statements::Add(Statement statement) {
  const std::lock_guard lock(mutex_);
  CheckRoom(statement);
  return entries_.emplace(NewId("prepared-"), Entry{std::move(statement)}).first->first;
}

Statements::Entries::iterator Statements::Locate(std::string_view id) {
  const auto found = entries_.find(id);
  if (found != entries_.end() && found->second.since_use.Seconds() <= life_seconds_) return found;
  throw Refusal(Status::kNotFound, "There is no prepared statement " + Excerpt(id) + ".",
                "prepared_not_found", "prepared");
}

Statement Statements::Find(std::string_view id) {
  const std::lock_guard lock(mutex_);
  Entry& entry = Locate(id)->second;
  entry.since_use = {};
  return entry.statement;
}

void Statements::Drop(std::string_view id) {
  const std::lock_guard lock(mutex_);
  entries_.erase(Locate(id));
}

void Statements::DropExpired() {
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [&](const auto& entry) {
    return entry.second.since_use.Seconds() > life_seconds_;
  });
}

size_t Statements::size() const {
  const std::lock_guard lock(mutex_);
  return entries_.size();
}

std::string NewId(std::string_view prefix) {
  return Concatenate(prefix, Hex(RandomBits()), Hex(RandomBits()));
}

}  // namespace spanwise
