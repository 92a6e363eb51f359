#include "engine/embedder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.h"
#include "engine/fingerprint.h"
#include "engine/remote_embedding.h"

namespace spanwise {
namespace {

constexpr size_t kTextsBetweenPolls = 256;

// Adds to a gauge while it lives.
class Share {
 public:
  Share(std::atomic<size_t>& gauge, size_t count) : gauge_(gauge) { Set(count); }
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share() { Set(0); }

  void Set(size_t count) { gauge_ += count - std::exchange(count_, count); }

 private:
  std::atomic<size_t>& gauge_;
  size_t count_ = 0;
};

// How many of the first texts fit in `tokens`. A text cannot be split, so at least one.
size_t CountFitting(std::span<const std::vector<Token>> texts, int64_t tokens) {
  size_t count = 0;
  while (count < texts.size() && (tokens -= std::ssize(texts[count])) >= 0) ++count;
  return std::max<size_t>(count, 1);
}

}  // namespace

// Only the holder of a turn uses the encoder.
struct Embedder::Loaded {
  Loaded(const Settings& settings, const EncoderConfig& config, const std::filesystem::path& folder,
         std::shared_ptr<Turns> shared)
      : turns(std::move(shared)),
        backend(NewReferenceBackend(settings)),
        checkpoint(folder),
        encoder(config, checkpoint, *backend) {}

  const std::shared_ptr<Turns> turns;
  const std::unique_ptr<EncoderBackend> backend;
  Checkpoint checkpoint;
  Encoder encoder;
};

Embedder::Embedder(const std::filesystem::path& folder, std::shared_ptr<Fleet> fleet)
    : config_(ReadEncoderConfig(folder)), tokenizer_(folder), fleet_(std::move(fleet)) {
  if (tokenizer_.size() > config_.vocabulary) {
    throw Error(folder.string(),
                " is inconsistent: its tokenizer has more tokens than its config.json.");
  }
}

Embedder::Embedder(const Settings& settings, const std::filesystem::path& folder,
                   std::shared_ptr<Turns> turns)
    : Embedder(folder, nullptr) {
  loaded_ = std::make_unique<Loaded>(settings, config_, folder, std::move(turns));
  fingerprint_ = DigestOfModel(folder, {}, NeverStop);
  const std::string arithmetic = Concatenate(kArithmeticVersion, " ", loaded_->backend->name());
  identity_ = DigestOfSmallFiles(ReadSmallFiles(folder), DigestOf(arithmetic, fingerprint_));
}

std::unique_ptr<Embedder> Embedder::Remote(const std::shared_ptr<Fleet>& fleet, const Poll& poll) {
  std::unique_ptr<Embedder> embedder;
  fleet->WithFiles(poll, [&](const std::filesystem::path& folder) {
    embedder.reset(new Embedder(folder, fleet));
  });
  embedder->fingerprint_ = fleet->model().fingerprint;
  embedder->identity_ = fleet->model().identity;
  return embedder;
}

Embedder::~Embedder() = default;

std::vector<float> Embedder::Embed(std::span<const std::string_view> texts, const Poll& poll,
                                   bool is_urgent) {
  std::vector<std::vector<Token>> all;
  for (const std::string_view text : texts) {
    const std::vector<Token> tokens = tokenizer_.Encode(text);
    all.emplace_back(tokens.data(), tokens.data() + std::min(tokens.size(), most_tokens()));
    if (all.size() % kTextsBetweenPolls == 0) poll();
  }
  return EmbedTokens(std::move(all), poll, is_urgent);
}

std::vector<float> Embedder::EmbedTokens(std::vector<std::vector<Token>> texts, const Poll& poll,
                                         bool is_urgent) {
  is_urgent = is_urgent && texts.size() <= kMostUrgentCalls;
  if (fleet_) return EmbedOnServers(*fleet_, texts, width(), is_urgent, poll);
  const auto is_foreign = [&](Token token) { return token < 0 || token >= tokenizer_.size(); };
  for (std::vector<Token>& tokens : texts) {
    if (tokens.size() > most_tokens() || std::ranges::any_of(tokens, is_foreign))
      throw Error("A text to embed has too many tokens, or one that is not the model's.");
    tokens.reserve(tokens.size() + 2);
    tokens.insert(tokens.begin(), tokenizer_.opening());
    tokens.push_back(tokenizer_.closing());
  }
  std::vector<float> vectors = Compute(texts, poll, is_urgent);
  if (!std::ranges::all_of(vectors, [](float element) { return std::isfinite(element); })) {
    throw Error(
        "The embedding model gave numbers that are not finite: its weights are probably damaged.");
  }
  return vectors;
}

std::vector<float> Embedder::Compute(std::span<const std::vector<Token>> texts, const Poll& poll,
                                     bool is_urgent) {
  Encoder& encoder = loaded_->encoder;
  std::vector<float> vectors;
  for (Share waiting(waiting_, texts.size()); !texts.empty(); waiting.Set(texts.size())) {
    poll();
    const Turns::Turn turn(*loaded_->turns, {this, [is_urgent] { return is_urgent; }}, poll);
    const int share = turn.is_crowded() && !is_urgent ? kBulkShare : 1;
    const size_t count = CountFitting(texts, encoder.capacity() / share);
    const Share running(running_, count);
    waiting.Set(texts.size() - count);
    const auto made = encoder.Embed(texts.first(count), [&] { return turn.ShouldYield(); });
    for (const std::vector<float>& vector : made)
      vectors.insert(vectors.end(), vector.begin(), vector.end());
    texts = texts.subspan(made.size());
  }
  return vectors;
}

}  // namespace spanwise
