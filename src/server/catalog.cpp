#include "server/catalog.h"

#include <algorithm>

#include "engine/runner.h"
#include "engine/wire.h"
#include "server/http/refusal.h"

namespace spanwise {
namespace {

Catalog::Model Describe(Embedder& embedder, const Listed& listed) {
  return {.embedder = &embedder,
          .description = {listed.name, embedder.fingerprint(), embedder.identity()},
          .files = ReadSmallFiles(listed.path)};
}

Catalog::Model Describe(Engine& engine, const Listed& listed, const Poll& poll) {
  const Digest fingerprint = engine.Fingerprint(poll);
  Catalog::Model model = {.engine = &engine, .files = ReadSmallFiles(listed.path)};
  model.description = {listed.name,
                       fingerprint,
                       DigestOfSmallFiles(model.files, fingerprint),
                       engine.settings().Get("precision"),
                       engine.Pages(poll),
                       engine.settings().step_tokens,
                       engine.runner().cost().machine()};
  // Those of the null device are infinite, which JSON cannot say.
  Peaks& peaks = model.description.machine.peaks;
  for (double* peak : {&peaks.products, &peaks.attention, &peaks.bandwidth})
    *peak = std::min(*peak, 1e30);
  return model;
}

Refusal Unlisted(std::string_view kind, std::string_view name, std::span<const Listed> all) {
  const std::string names = ListOf(all, &Listed::name);
  const bool is_corpus = kind == "corpus";
  return {Status::kNotFound,
          Concatenate("This server has no ", kind, name.empty() ? "" : " " + Excerpt(name), ".",
                      names.empty() ? "" : " It has " + names + "."),
          is_corpus ? "corpus_not_found" : "model_not_found", is_corpus ? "" : "model"};
}

// It takes as long wherever the two differ.
bool IsSameKey(std::string_view given, std::string_view key) {
  unsigned difference = given.size() == key.size() ? 0 : 1;
  for (size_t i = 0; i < given.size(); ++i) difference |= given[i] ^ key[i % key.size()];
  return difference == 0;
}

}  // namespace

Catalog::Catalog(const ServerOptions& options, const Poll& poll)
    : options_(options),
      engines_(std::make_shared<Models>(
          options.settings, [this](const std::string& name, Models::Need need,
                                   const Poll& /*poll*/) { return FolderOf(name, need); })) {
  if (options.embedding_model)
    embedding_model_ = Describe(engines_->OpenEmbedder("", poll), *options.embedding_model);
  for (const Listed& corpus : options.corpora) {
    if (!embedding_model_ ||
        Corpus(corpus.path).fingerprint() != embedding_model_->description.fingerprint)
      throw Error("The corpus ", corpus.name, " needs the embedding model that it was made with.");
  }
  for (const Listed& listed : options.models) {
    Engine& engine = engines_->Open(listed.name, poll);
    engines_->Load(engine, poll);
    models_.push_back(Describe(engine, listed, poll));
  }
  while (tenants_.size() < std::max<size_t>(options.api_keys.size(), 1)) {
    tenants_.emplace_back(engines_, tenants_.size(), options)
        .engine.retriever()
        .FindCorporaBy([this](const std::string& name) { return FindCorpus(name); });
  }
}

// A corpus names its embedding model as it was called when the corpus was made.
std::filesystem::path Catalog::FolderOf(const std::string& name, Models::Need need) const {
  if (need == Models::Need::kEmbedder) {
    if (!options_.embedding_model) throw Unlisted("embedding model", "", {});
    return options_.embedding_model->path;
  }
  const auto found = std::ranges::find(options_.models, name, &Listed::name);
  if (found == options_.models.end()) throw Unlisted("model", name, options_.models);
  return found->path;
}

const Catalog::Model& Catalog::FindModel(std::string_view name) const {
  for (const Model& model : models_) {
    if (name.empty() || name == model.description.name) return model;
  }
  throw Unlisted("model", name, options_.models);
}

const Catalog::Model& Catalog::FindEmbeddingModel(std::string_view name) const {
  const std::optional<Listed>& listed = options_.embedding_model;
  if (!listed || !embedding_model_) throw Unlisted("embedding model", name, {});
  if (!name.empty() && name != listed->name) throw Unlisted("embedding model", name, {&*listed, 1});
  return *embedding_model_;
}

std::filesystem::path Catalog::FindCorpus(std::string_view name) const {
  const auto found = std::ranges::find(options_.corpora, name, &Listed::name);
  if (found == options_.corpora.end()) throw Unlisted("corpus", name, options_.corpora);
  return found->path;
}

Tenant* Catalog::FindTenant(std::string_view key) {
  Tenant* found = options_.api_keys.empty() ? &tenants_.front() : nullptr;
  for (size_t i = 0; i < options_.api_keys.size(); ++i) {
    if (IsSameKey(key, options_.api_keys[i])) found = &tenants_[i];
  }
  return found;
}

size_t Catalog::CountStatements() const {
  size_t count = 0;
  for (const Tenant& tenant : tenants_) count += tenant.statements.size();
  return count;
}

void Catalog::DropExpiredStatements() {
  for (Tenant& tenant : tenants_) tenant.statements.DropExpired();
}

}  // namespace spanwise
