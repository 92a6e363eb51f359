#include "engine/models.h"

#include "base/stopwatch.h"

namespace spanwise {
namespace {

std::filesystem::path NameAsFolder(const std::string& name, Models::Need /*need*/,
                                   const Poll& /*poll*/) {
  return name;
}

}  // namespace

Models::Models(Settings settings, Finder finder)
    : settings_(std::move(settings)), finder_(finder ? std::move(finder) : NameAsFolder) {}

Engine& Models::Open(const std::string& name, const Poll& poll) {
  Settings settings = settings_;
  if (!name.empty()) settings.model = name;
  const auto lock = LockPolling(mutex_, poll);
  std::unique_ptr<Engine>& engine = engines_[settings.model];
  if (engine) return *engine;
  engine = settings.endpoints.empty()
               ? std::make_unique<Engine>(
                     settings, finder_(settings.model, Need::kAllButWeights, poll), turns_)
               : Engine::Remote(std::make_shared<Fleet>(settings, poll), poll);
  return *engine;
}

double Models::Load(Engine& engine, const Poll& poll) {
  const Stopwatch watch;
  if (engine.fleet() != nullptr || engine.IsLoaded(poll)) return 0;
  finder_(engine.settings().model, Need::kWeights, poll);
  engine.Load(poll);
  return watch.Seconds();
}

Embedder& Models::OpenEmbedder(const std::string& name, const Poll& poll, double* load_seconds) {
  const std::string& model = name.empty() ? settings_.embedding_model : name;
  const auto lock = LockPolling(mutex_, poll);
  std::shared_ptr<Embedder>& embedder = embedders_[model];
  if (embedder) return *embedder;
  const Stopwatch watch;
  if (settings_.endpoints.empty()) {
    const std::filesystem::path folder = finder_(model, Need::kEmbedder, poll);
    std::shared_ptr<Embedder>& loaded = embedders_[folder];
    if (!loaded) loaded = std::make_shared<Embedder>(settings_, folder, turns_);
    embedder = loaded;
  } else {
    Settings settings = settings_;
    settings.embedding_model = model;
    embedder =
        Embedder::Remote(std::make_shared<Fleet>(settings, poll, Fleet::Kind::kEmbedding), poll);
  }
  if (load_seconds != nullptr) *load_seconds += watch.Seconds();
  return *embedder;
}

}  // namespace spanwise
