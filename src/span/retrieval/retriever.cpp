#include "span/retrieval/retriever.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"

namespace spanwise {
namespace {

constexpr size_t kRememberedCorpora = 8;

// Changes when the file is replaced.
std::string StampOf(const std::string& file) {
  struct stat status = {};
  if (stat(file.c_str(), &status) != 0) {
    throw Error("There is no corpus ", file, ". Make it with spanwise index.");
  }
  return Concatenate(status.st_dev, " ", status.st_ino, " ", status.st_size, " ",
                     status.st_mtim.tv_sec, " ", status.st_mtim.tv_nsec);
}

Digest KeyOf(const SpanNode& node, std::string_view document) {
  return DigestOf(document, {reinterpret_cast<uintptr_t>(&node)});
}

}  // namespace

std::shared_ptr<Retriever::Slot> Retriever::SlotOf(const Digest& key) {
  const std::lock_guard lock(mutex_);
  const auto known =
      std::ranges::find_if(recent_, [&](const auto& entry) { return entry.first == key; });
  if (known != recent_.end()) {
    recent_.splice(recent_.begin(), recent_, known);
  } else {
    recent_.emplace_front(key, std::make_shared<Slot>());
  }
  if (recent_.size() > kRememberedCorpora) recent_.pop_back();
  return recent_.front().second;
}

Embedder& Retriever::Visit::EmbedderOf(const std::string& model) {
  double seconds = 0;
  Embedder& embedder = retriever_.models_.OpenEmbedder(model, poll_, &seconds);
  tally_.AddLoad(seconds);
  return embedder;
}

std::shared_ptr<const Corpus> Retriever::Visit::Open(const SpanNode& node,
                                                     std::string_view document) {
  const bool is_file = node.kind == SpanNode::Kind::kRetrieve;
  const std::string file =
      is_file && retriever_.finder_ ? retriever_.finder_(node.text).string() : node.text;
  const Digest key = is_file
                         ? DigestOf(StampOf(file))
                         : DigestOf(document, DigestOf(node.text, DigestOf(node.options.model)));
  const std::shared_ptr<Slot> slot = retriever_.SlotOf(key);
  const auto lock = LockPolling(slot->mutex, poll_);
  if (slot->corpus) return slot->corpus;
  if (is_file) return slot->corpus = std::make_shared<Corpus>(file);
  const Corpus::Document whole = {node.text, std::string(document)};
  const std::string& model = node.options.model;
  return slot->corpus = std::make_shared<Corpus>(std::span(&whole, 1), EmbedderOf(model), model,
                                                 Corpus::kPassageTokens, poll_, is_urgent_);
}

Embedder& Retriever::Visit::EmbedderOf(const SpanNode& node, const Corpus& corpus) {
  // Servers have their own name for a file's model, and a folder may have moved. Then the setting
  // says which it is.
  const bool is_served = !retriever_.models_.settings().endpoints.empty();
  const bool is_renamed =
      is_served ? node.kind == SpanNode::Kind::kRetrieve
                : corpus.model().starts_with('/') && access(corpus.model().c_str(), F_OK) != 0;
  Embedder& embedder = EmbedderOf(is_renamed ? "" : corpus.model());
  if (embedder.fingerprint() == corpus.fingerprint()) return embedder;
  if (is_served) {
    throw Error("The corpus ", node.text, " was made with ", corpus.model(), ", and the servers' ",
                embedder.fleet()->model().name, " has other files. Start them with that as ",
                "--embedding-model, or make it again with spanwise index.");
  }
  throw Error("The corpus ", node.text, " was made with ", corpus.model(),
              ", whose files have changed or moved. Make it again with spanwise index.");
}

void Retriever::Visit::SearchAhead(std::span<const Wanted> searches) {
  struct Pending {
    const Wanted* wanted;
    const Corpus* corpus;
  };
  std::map<Embedder*, std::unordered_map<Digest, Pending, Digest::Hash>> all;
  for (const Wanted& wanted : searches) {
    const Digest source = KeyOf(*wanted.node, wanted.document);
    const Digest search = DigestOf(wanted.body, source);
    if (found_.contains(search)) continue;
    std::shared_ptr<const Corpus>& corpus = corpora_[source];
    if (!corpus) corpus = Open(*wanted.node, wanted.document);
    all[&EmbedderOf(*wanted.node, *corpus)][search] = {&wanted, corpus.get()};
  }
  for (const auto& [embedder, group] : all) {
    std::vector<std::string_view> bodies;
    for (const auto& [_, pending] : group) bodies.emplace_back(pending.wanted->body);
    const std::vector<float> vectors = embedder->Embed(bodies, poll_, is_urgent_);
    for (std::span rest(vectors); const auto& [search, pending] : group) {
      poll_();
      found_[search] =
          pending.corpus->Nearest(rest.first(embedder->width()), pending.wanted->node->count);
      rest = rest.subspan(embedder->width());
    }
  }
}

std::vector<std::string_view> Retriever::Visit::Search(const SpanNode& node, std::string_view body,
                                                       std::string_view document) {
  const Digest search = DigestOf(body, KeyOf(node, document));
  if (!found_.contains(search))
    SearchAhead(std::array{Wanted{&node, std::string(body), std::string(document)}});
  return found_.at(search);
}

}  // namespace spanwise
