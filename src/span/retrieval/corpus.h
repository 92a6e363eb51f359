// Passages and their embeddings. docs/stored-formats.md gives the file's format.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/hash.h"
#include "base/poll.h"
#include "engine/embedder.h"

namespace spanwise {

// Safe to share between threads.
class Corpus {
 public:
  struct Document {
    // Stands before each of its passages, unless it is empty.
    std::string title;
    std::string text;
  };
  static constexpr size_t kPassageTokens = 200;

  // Cuts the documents into passages, and embeds each distinct one. `model` is the embedder's name,
  // and `is_urgent` is as in Embedder::Embed.
  Corpus(std::span<const Document> documents, Embedder& embedder, std::string model,
         size_t passage_tokens = kPassageTokens, const Poll& poll = NeverStop,
         bool is_urgent = false);
  // Throws an Error that names the file.
  explicit Corpus(const std::filesystem::path& file);
  void Save(const std::filesystem::path& file) const;

  const std::string& model() const { return model_; }
  const Digest& fingerprint() const { return fingerprint_; }
  const std::vector<std::string>& passages() const { return passages_; }

  // The `count` passages nearest to an embedding by the same model, nearest first.
  std::vector<std::string_view> Nearest(std::span<const float> query, size_t count) const;

 private:
  std::string model_;
  Digest fingerprint_;
  std::vector<std::string> passages_;
  std::vector<float> vectors_;  // [passages, width]
};

}  // namespace spanwise
