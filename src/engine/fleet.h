// The servers of the setting `endpoint`, and one model on them.
#pragma once

#include <filesystem>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/hash.h"
#include "base/poll.h"
#include "base/settings.h"
#include "base/stopwatch.h"
#include "engine/cost_model.h"
#include "engine/whereabouts.h"

namespace spanwise {

// What a server says of a model. An embedding model has only the first three.
struct ServedModel {
  std::string name;
  // As the Engine or the Embedder gives it, and that with all else that an answer depends on.
  Digest fingerprint;
  Digest identity;
  std::string precision;
  int pages = 0;
  int step_tokens = 0;
  CostModel::Machine machine;
};

// Safe to share between threads.
class Fleet {
 public:
  // A server that has failed gets no work, unless no other is left, until it answers a probe. It is
  // sent one this often.
  static constexpr double kProbeSeconds = 5;

  enum class Kind { kLanguage, kEmbedding };

  // Asks the servers about `settings.model`, or `settings.embedding_model`. Throws an Error if none
  // answers, or if two would give different answers.
  Fleet(const Settings& settings, const Poll& poll, Kind kind = Kind::kLanguage);

  bool embeds() const { return kind_ == Kind::kEmbedding; }
  std::span<const std::string> urls() const { return urls_; }
  const std::string& api_key() const { return api_key_; }
  // With the fewest pages that any server has.
  const ServedModel& model() const { return model_; }
  Whereabouts& whereabouts() { return whereabouts_; }

  // Calls `use` with a folder that has all the model's files but its weights, until that returns.
  void WithFiles(const Poll& poll, const std::function<void(const std::filesystem::path&)>& use);

  // Whether it has the same servers, key and model.
  bool IsLike(const Fleet& other) const;
  // Believes a fleet that is like it, and newer, about which servers have failed.
  void TakeFailures(const Fleet& newer);

  void NoteFailure(size_t server);
  void NoteAnswer(size_t server);
  bool HasFailed(size_t server) const;
  // Whether the caller should probe it now.
  bool TakeProbe(size_t server);
  // At least 1.
  int CountLiving() const;

 private:
  const Kind kind_;
  const std::vector<std::string> urls_;
  const std::string api_key_;
  ServedModel model_;
  Whereabouts whereabouts_;
  mutable std::mutex mutex_;
  // Since it failed, or was last probed.
  std::vector<std::optional<Stopwatch>> failures_;
};

// The numbers of `urls`, in the order in which the key prefers them. Adding or removing one moves
// only its own keys.
std::vector<size_t> RankServers(uint64_t affinity, std::span<const std::string> urls);

}  // namespace spanwise
