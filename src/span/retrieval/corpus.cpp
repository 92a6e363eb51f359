#include "span/retrieval/corpus.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <unordered_set>

#include "base/error.h"
#include "base/json.h"
#include "base/mapped_file.h"
#include "base/sealed_file.h"
#include "span/retrieval/chunks.h"

namespace spanwise {
namespace {

constexpr std::string_view kKind = "spanwise corpus ";
constexpr std::string_view kFormat = "spanwise corpus 1";

}  // namespace

Corpus::Corpus(std::span<const Document> documents, Embedder& embedder, std::string model,
               size_t passage_tokens, const Poll& poll, bool is_urgent)
    : model_(std::move(model)), fingerprint_(embedder.fingerprint()) {
  passage_tokens = std::min(passage_tokens, embedder.most_tokens());
  std::unordered_set<Digest, Digest::Hash> seen;
  for (const auto& [title, text] : documents) {
    poll();
    const std::string heading = title.empty() ? "" : title + ": ";
    const size_t taken = embedder.tokenizer().Encode(heading).size();
    // A title that would crowd out the text is not repeated.
    const bool repeats = 2 * taken <= passage_tokens && !text.empty();
    for (const std::string& part :
         CutIntoPassages(repeats ? text : heading + text, embedder.tokenizer(),
                         passage_tokens - (repeats ? taken : 0))) {
      std::string passage = repeats ? heading + part : part;
      if (seen.insert(DigestOf(passage)).second) passages_.push_back(std::move(passage));
    }
  }
  vectors_ = embedder.Embed(std::vector<std::string_view>(passages_.begin(), passages_.end()), poll,
                            is_urgent);
}

Corpus::Corpus(const std::filesystem::path& file) {
  const MappedFile mapped(file);
  const auto refuse = [&](std::string_view cause) {
    return Error("The corpus ", file.string(), " ", cause, ". Make it with spanwise index.");
  };
  if (!mapped.text().starts_with(kKind)) throw refuse("is some other kind of file");
  if (!mapped.text().starts_with(std::string(kFormat) + '\n'))
    throw refuse("is of a later version of spanwise");
  const auto body = Unseal(mapped.bytes(), kFormat);
  if (!body) throw refuse("is damaged");
  const std::string_view text(reinterpret_cast<const char*>(body->data()), body->size());
  const std::string_view line = text.substr(0, text.find('\n'));
  size_t width = 0;
  try {
    const Json header = ParseJson(line, file.string());
    model_ = header.at("model");
    fingerprint_ = {header.at("fingerprint").at(0), header.at("fingerprint").at(1)};
    passages_ = header.at("passages");
    width = header.at("width").get<uint16_t>();
  } catch (const Json::exception&) {
    throw refuse("is damaged");
  }
  const size_t bytes = passages_.size() * width * sizeof(float);
  if (bytes == 0 || line.size() + 1 + bytes != text.size()) throw refuse("is damaged");
  vectors_.resize(passages_.size() * width);
  std::memcpy(vectors_.data(), text.data() + line.size() + 1, bytes);
}

void Corpus::Save(const std::filesystem::path& file) const {
  if (passages_.empty()) throw Error("There is no text to index.");
  const Json header = {{"model", model_},
                       {"fingerprint", {fingerprint_.low, fingerprint_.high}},
                       {"width", vectors_.size() / passages_.size()},
                       {"passages", passages_}};
  const std::string line = header.dump() + '\n';
  try {
    WriteSealed(file, kFormat,
                {std::as_bytes(std::span(line)), std::as_bytes(std::span(vectors_))});
  } catch (const Error& cause) {
    throw Error("Cannot write ", file.string(), ": ", cause.what(), ".");
  }
}

std::vector<std::string_view> Corpus::Nearest(std::span<const float> query, size_t count) const {
  if (query.size() * passages_.size() != vectors_.size())
    throw Error("A corpus is of another embedding model.");
  std::vector<std::pair<float, size_t>> distances;
  distances.reserve(passages_.size());
  for (size_t i = 0; i < passages_.size(); ++i) {
    distances.emplace_back(
        -std::transform_reduce(query.begin(), query.end(), &vectors_[i * query.size()], 0.0F), i);
  }
  const auto end = distances.begin() + static_cast<ptrdiff_t>(std::min(count, distances.size()));
  std::ranges::partial_sort(distances, end);
  std::vector<std::string_view> nearest;
  for (auto near = distances.begin(); near != end; ++near)
    nearest.emplace_back(passages_[near->second]);
  return nearest;
}

}  // namespace spanwise
