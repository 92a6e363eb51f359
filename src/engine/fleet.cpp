#include "engine/fleet.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <numeric>
#include <set>

#include "base/api_keys.h"
#include "base/error.h"
#include "engine/courier.h"
#include "engine/wire.h"

namespace spanwise {
namespace {

std::string KeyIn(const Settings& settings) {
  const std::vector<std::string> keys =
      settings.api_key.empty() ? ApiKeysInEnvironment() : std::vector{settings.api_key};
  if (keys.empty()) return "";
  CheckApiKey(keys.front());
  return keys.front();
}

// Asks all the servers, or just one, until one has answered.
void Ask(Fleet& fleet, Json body, bool asks_all, const Poll& poll,
         const std::function<void(size_t, const Json&)>& take) {
  body["embeds"] = fleet.embeds();
  Courier courier(fleet, std::make_shared<Tally>(), poll);
  std::set<size_t> asked;
  const Stopwatch watch;
  // The others have this long, once one has answered.
  std::optional<double> deadline;
  while (!deadline || (!asked.empty() && watch.Seconds() < *deadline)) {
    for (const size_t server : asked.empty() ? courier.Available() : std::vector<size_t>()) {
      asked.insert(server);
      courier.Send({.server = server,
                    .route = "model",
                    .body = body,
                    .on_line = [&, server](const Json& line) { take(server, line); },
                    .on_end =
                        [&, server](bool is_done) {
                          asked.erase(server);
                          if (is_done && !deadline) deadline = 2 * watch.Seconds() + 1;
                        }});
      if (!asks_all) break;
    }
    courier.Turn();
  }
  for (const size_t server : asked) fleet.NoteFailure(server);
}

}  // namespace

Fleet::Fleet(const Settings& settings, const Poll& poll, Kind kind)
    : kind_(kind), urls_(settings.endpoints), api_key_(KeyIn(settings)), failures_(urls_.size()) {
  const auto setting = embeds() ? &Settings::embedding_model : &Settings::model;
  const Json name = settings.*setting == Settings().*setting ? Json() : Json(settings.*setting);
  std::string first;
  Ask(*this, {{"model", name}}, true, poll, [&](size_t server, const Json& line) {
    const auto found = line.at("model").get<ServedModel>();
    if (first.empty()) {
      first = urls_[server];
      model_ = found;
    } else if (found.identity != model_.identity || found.name != model_.name) {
      throw Error("The servers ", first, " and ", urls_[server],
                  " would give different answers: ", "they need the same ",
                  embeds() ? "embedding " : "", "model under the same name, ",
                  "in the same precision, on the same kind of processor.");
    }
    model_.pages = std::min(model_.pages, found.pages);
  });
  if (!embeds() && settings.precision != Precision::kAuto &&
      settings.Get("precision") != model_.precision) {
    throw Error("The precision is set to ", settings.Get("precision"), ", but ", first, " runs ",
                model_.name, " in ", model_.precision, ".");
  }
}

void Fleet::WithFiles(const Poll& poll,
                      const std::function<void(const std::filesystem::path&)>& use) {
  std::string name = std::filesystem::temp_directory_path() / "spanwise-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    throw Error("Cannot make the folder ", name, ": ", std::strerror(errno), ".");
  const std::filesystem::path folder = name;
  const std::shared_ptr<void> removal(nullptr, [&](void* /*nothing*/) {
    std::error_code ignored;
    std::filesystem::remove_all(folder, ignored);
  });
  const Json body = {{"model", model_.name}, {"identity", model_.identity}, {"files", true}};
  Ask(*this, body, false, poll, [&](size_t /*server*/, const Json& line) {
    for (const char* file : kSmallFiles) {
      if (!line.at("files").contains(file)) continue;
      std::error_code left_to_the_write;
      std::filesystem::create_directory((folder / file).parent_path(), left_to_the_write);
      std::ofstream out(folder / file, std::ios::binary);
      if (!(out << line["files"][file].get_ref<const std::string&>() << std::flush))
        throw Error("Cannot write in ", name, ": ", std::strerror(errno), ".");
    }
  });
  use(folder);
}

bool Fleet::IsLike(const Fleet& other) const {
  const auto key = [](const Fleet& fleet) {
    const ServedModel& model = fleet.model_;
    return std::tie(fleet.urls_, fleet.api_key_, model.name, model.identity, model.pages,
                    model.step_tokens);
  };
  return key(*this) == key(other);
}

void Fleet::TakeFailures(const Fleet& newer) {
  const std::scoped_lock lock(mutex_, newer.mutex_);
  failures_ = newer.failures_;
}

void Fleet::NoteFailure(size_t server) {
  const std::lock_guard lock(mutex_);
  failures_[server].emplace();
  whereabouts_.Clear(server);
}

void Fleet::NoteAnswer(size_t server) {
  const std::lock_guard lock(mutex_);
  failures_[server].reset();
}

bool Fleet::HasFailed(size_t server) const {
  const std::lock_guard lock(mutex_);
  return failures_[server].has_value();
}

bool Fleet::TakeProbe(size_t server) {
  const std::lock_guard lock(mutex_);
  std::optional<Stopwatch>& since = failures_[server];
  if (!since || since->Seconds() < kProbeSeconds) return false;
  since.emplace();
  return true;
}

int Fleet::CountLiving() const {
  const std::lock_guard lock(mutex_);
  return std::max(
      static_cast<int>(std::ranges::count(failures_, false, &std::optional<Stopwatch>::has_value)),
      1);
}

std::vector<size_t> RankServers(uint64_t affinity, std::span<const std::string> urls) {
  std::vector<size_t> order(urls.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return DigestOf(urls[i], {affinity}).low; });
  return order;
}

}  // namespace spanwise
