#include "server/routes/worker.h"

#include "engine/wire.h"

namespace spanwise {

void CheckVersion(const Json& body) {
  if (body.at("version") != kWireVersion)
    throw Error("It is another release of spanwise. The client and its servers need the same one.");
}

void CheckIdentity(const Catalog::Model& model, const Digest& identity) {
  if (identity == model.description.identity) return;
  throw Error("Its model ", model.description.name,
              " is not the one that the client began with: it has other files, ",
              "another precision or another kind of processor.");
}

Engine& EngineOf(const Request& request, const std::string& name, const Digest& identity) {
  const Catalog::Model& model = request.catalog.FindModel(name);
  CheckIdentity(model, identity);
  return *model.engine;
}

const Catalog::Model& EmbeddingModelOf(const Request& request, const std::string& name) try {
  return request.catalog.FindEmbeddingModel(name);
} catch (Refusal& refusal) {
  refusal.message += " With an endpoint, embeddings are computed on the servers. ";
  refusal.message += request.catalog.embedding_model()
                         ? "Name theirs, or start them with this one as --embedding-model."
                         : "Start each with --embedding-model.";
  throw;
}

void Reporter::Send(Json line) {
  line["stats"] = request_.tally->Snapshot();
  request_.Line(line);
  since_line_ = {};
}

void Reporter::Poll() {
  request_.poll();
  if (since_line_.Seconds() > 0.5) Send(Json::object());
}

void DescribeModel(Request& request) {
  const Json body = Body(request.body).json;
  CheckVersion(body);
  const std::string name = body.at("model").is_null() ? "" : body["model"];
  // A client that has left `model` alone gets our default, unless we have its own.
  const bool has_usual =
      std::ranges::count(request.catalog.options().models, Settings().model, &Listed::name) > 0;
  const Catalog::Model& model =
      body.value("embeds", false)
          ? EmbeddingModelOf(request, name)
          : request.catalog.FindModel(name.empty() && has_usual ? Settings().model : name);
  Json line = {{"model", model.description}, {"end", true}};
  if (body.contains("files")) {
    CheckIdentity(model, body.at("identity"));
    line["files"] = model.files;
  }
  request.Line(line);
}

}  // namespace spanwise
