#pragma once

#include <atomic>
#include <ctime>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/fingerprint.h"
#include "engine/fleet.h"
#include "server/options.h"
#include "server/statements.h"
#include "span/span_engine.h"

namespace spanwise {

// The holder of one API key, or everyone if there is none.
struct Tenant {
  Tenant(std::shared_ptr<Models> models, uint64_t number, const ServerOptions& options)
      : engine(std::move(models), number),
        statements(options.most_prepared, options.prepared_seconds) {}

  SpanEngine engine;
  Statements statements;
};

// All that the operator has listed, loaded. A request reaches models and files through this alone.
// Safe to share between threads.
class Catalog {
 public:
  struct Model {
    // It has one of these two.
    Engine* engine = nullptr;
    Embedder* embedder = nullptr;
    ServedModel description;
    SmallFiles files;
  };

  // `options` must outlive this.
  Catalog(const ServerOptions& options, const Poll& poll);

  const ServerOptions& options() const { return options_; }
  const std::vector<Model>& models() const { return models_; }
  const std::optional<Model>& embedding_model() const { return embedding_model_; }
  std::time_t started() const { return started_; }

  // An empty name is the default's. Each throws a Refusal for a name that is not listed.
  const Model& FindModel(std::string_view name) const;
  const Model& FindEmbeddingModel(std::string_view name) const;
  std::filesystem::path FindCorpus(std::string_view name) const;

  // Null for a key that is wrong.
  Tenant* FindTenant(std::string_view key);

  // Of all keys.
  size_t CountStatements() const;
  void DropExpiredStatements();

  // How many queries hold documents here.
  std::atomic<int>& sessions() { return sessions_; }

 private:
  std::filesystem::path FolderOf(const std::string& name, Models::Need need) const;

  const ServerOptions& options_;
  const std::time_t started_ = std::time(nullptr);
  const std::shared_ptr<Models> engines_;
  std::vector<Model> models_;
  std::optional<Model> embedding_model_;
  std::deque<Tenant> tenants_;
  std::atomic<int> sessions_ = 0;
};

}  // namespace spanwise
