#pragma once

#include <atomic>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/hash.h"
#include "base/poll.h"
#include "base/settings.h"
#include "engine/fleet.h"
#include "engine/turns.h"
#include "model/encoder.h"
#include "text/word_piece.h"

namespace spanwise {

// An embedding model. It runs on the CPU in f32, whatever the settings say, so that a corpus and
// its passages are the same on every device. Safe to share between threads.
class Embedder {
 public:
  // Loads it, to share the cores with the other users of `turns`. Throws an Error for a model that
  // we cannot read.
  Embedder(const Settings& settings, const std::filesystem::path& folder,
           std::shared_ptr<Turns> turns = std::make_shared<Turns>());
  // One that tokenizes here, and has servers compute. The fleet's model must be an embedding model.
  static std::unique_ptr<Embedder> Remote(const std::shared_ptr<Fleet>& fleet, const Poll& poll);
  ~Embedder();

  const WordPiece& tokenizer() const { return tokenizer_; }
  int width() const { return config_.width; }
  // How many of a text's tokens it reads.
  size_t most_tokens() const { return config_.context_length - 2; }
  // Of the weights, the config and the tokenizer. Vectors of one fingerprint can be compared.
  const Digest& fingerprint() const { return fingerprint_; }
  // Of all that a vector depends on, to the bit.
  const Digest& identity() const { return identity_; }
  // Null unless it is remote.
  Fleet* fleet() const { return fleet_.get(); }
  // How many work for it side by side.
  int servers() const { return fleet_ ? fleet_->CountLiving() : 1; }

  // [texts, width], each of length 1. It reads a text's first `most_tokens`. More texts than
  // kMostUrgentCalls are bulk work, whatever `is_urgent` says.
  std::vector<float> Embed(std::span<const std::string_view> texts, const Poll& poll = NeverStop,
                           bool is_urgent = false);
  // The same, of the tokenizer's tokens. Throws an Error for any that Embed could not have made.
  std::vector<float> EmbedTokens(std::vector<std::vector<Token>> texts, const Poll& poll,
                                 bool is_urgent);

  // Numbers of texts, in this process.
  size_t waiting() const { return waiting_; }
  size_t running() const { return running_; }

 private:
  struct Loaded;

  Embedder(const std::filesystem::path& folder, std::shared_ptr<Fleet> fleet);
  std::vector<float> Compute(std::span<const std::vector<Token>> texts, const Poll& poll,
                             bool is_urgent);

  const EncoderConfig config_;
  const WordPiece tokenizer_;
  // It has one of these two.
  const std::shared_ptr<Fleet> fleet_;
  std::unique_ptr<Loaded> loaded_;
  Digest fingerprint_;
  Digest identity_;
  std::atomic<size_t> waiting_ = 0;
  std::atomic<size_t> running_ = 0;
};

}  // namespace spanwise
