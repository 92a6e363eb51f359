#include "sql/engine_pool.h"

#include <algorithm>
#include <utility>

namespace spanwise {
namespace {

// Keeps the engine or embedder that stands for a model on servers, unless they have changed.
template <class Model>
std::shared_ptr<Model> Renew(std::shared_ptr<Model>& model, const std::shared_ptr<Fleet>& fleet,
                             const Poll& poll) {
  if (model && model->fleet()->IsLike(*fleet)) {
    model->fleet()->TakeFailures(*fleet);
  } else {
    model = Model::Remote(fleet, poll);
  }
  return model;
}

}  // namespace

std::shared_ptr<Engine> EnginePool::Open(Settings settings, const std::filesystem::path& folder,
                                         const Poll& poll) {
  settings = Engine::Resolve(settings, folder);
  // None of these changes the engine.
  settings.query = {};
  settings.embedding_model.clear();
  settings.api_key.clear();
  const auto lock = LockPolling(mutex_, poll);
  for (const Entry& entry : entries_) {
    if (entry.folder == folder && entry.engine->settings() == settings) return entry.engine;
  }
  entries_.push_back({folder, std::make_shared<Engine>(settings, folder, turns_)});
  return entries_.back().engine;
}

std::shared_ptr<Engine> EnginePool::OpenRemote(const Settings& settings, const Poll& poll) {
  const auto fleet = std::make_shared<Fleet>(settings, poll);
  const auto lock = LockPolling(mutex_, poll);
  return Renew(remotes_[settings.model], fleet, poll);
}

std::shared_ptr<Embedder> EnginePool::OpenEmbedder(const Settings& settings,
                                                   const std::filesystem::path& folder,
                                                   const Poll& poll) {
  const auto lock = LockPolling(mutex_, poll);
  std::shared_ptr<Embedder>& embedder = embedders_[{folder, settings.kernels, settings.threads}];
  if (!embedder) embedder = std::make_shared<Embedder>(settings, folder, turns_);
  return embedder;
}

std::shared_ptr<Embedder> EnginePool::OpenRemoteEmbedder(Settings settings, const std::string& name,
                                                         const Poll& poll) {
  settings.embedding_model = name;
  const auto fleet = std::make_shared<Fleet>(settings, poll, Fleet::Kind::kEmbedding);
  const auto lock = LockPolling(mutex_, poll);
  return Renew(remote_embedders_[name], fleet, poll);
}

void EnginePool::MakeRoomFor(const Engine& engine, const Poll& poll) {
  const auto lock = LockPolling(mutex_, poll);
  for (Entry& entry : entries_) {
    if (entry.engine.get() == &engine && std::exchange(entry.has_room, true)) return;
  }
  std::erase_if(entries_, [](const Entry& entry) { return entry.engine.use_count() == 1; });
}

}  // namespace spanwise
