#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "engine/models.h"
#include "engine/tally.h"
#include "span/query.h"
#include "span/retrieval/corpus.h"

namespace spanwise {

// Answers the retrieve and augment nodes, and remembers the corpora that were used last.
// Safe to share between threads.
class Retriever {
 public:
  // One query's use of it. The passages that it gives stay valid while it lives, and a file is read
  // as it was on first use. For one thread at a time.
  class Visit {
   public:
    // The time that loading models takes goes to `tally`. `is_urgent` is as in Embedder::Embed.
    Visit(Retriever& retriever, Tally& tally, const Poll& poll, bool is_urgent = false)
        : retriever_(retriever), tally_(tally), poll_(poll), is_urgent_(is_urgent) {}

    std::vector<std::string_view> Search(const SpanNode& node, std::string_view body,
                                         std::string_view document);

    struct Wanted {
      const SpanNode* node = nullptr;
      std::string body;
      std::string document;
    };
    // Makes searches that Search will be asked for. Their bodies are embedded together, so that
    // they do not each wait for a turn or for a server.
    void SearchAhead(std::span<const Wanted> searches);

   private:
    std::shared_ptr<const Corpus> Open(const SpanNode& node, std::string_view document);
    Embedder& EmbedderOf(const std::string& model);
    Embedder& EmbedderOf(const SpanNode& node, const Corpus& corpus);

    Retriever& retriever_;
    Tally& tally_;
    const Poll& poll_;
    const bool is_urgent_;
    std::unordered_map<Digest, std::shared_ptr<const Corpus>, Digest::Hash> corpora_;
    std::unordered_map<Digest, std::vector<std::string_view>, Digest::Hash> found_;
  };

  // `models` must outlive this.
  explicit Retriever(Models& models) : models_(models) {}

  // By default, the name that a query gives a corpus is its file. Call it before any visit.
  using Finder = std::function<std::filesystem::path(const std::string&)>;
  void FindCorporaBy(Finder finder) { finder_ = std::move(finder); }

 private:
  // A corpus is made under a lock of its own, so that a large one holds up no other's search.
  struct Slot {
    std::timed_mutex mutex;
    std::shared_ptr<const Corpus> corpus;
  };

  std::shared_ptr<Slot> SlotOf(const Digest& key);

  Models& models_;
  Finder finder_;
  std::mutex mutex_;
  std::list<std::pair<Digest, std::shared_ptr<Slot>>> recent_;
};

}  // namespace spanwise
