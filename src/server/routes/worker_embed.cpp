// /v1/worker/embed: the vectors of texts that were tokenized elsewhere, as the bits of their
// floats.
#include <bit>

#include "engine/wire.h"
#include "server/routes/worker.h"

namespace spanwise {

void EmbedTokens(Request& request) {
  const Json body = Body(request.body).json;
  CheckVersion(body);
  const Catalog::Model& model = EmbeddingModelOf(request, body.at("model"));
  CheckIdentity(model, body.at("identity"));
  if (body.at("texts").size() > kMostWireTexts) throw Error("The request has too many texts.");
  const bool is_urgent = request.Count(body.at("is_urgent") == true)->is_urgent();
  Reporter reporter(request);
  const std::vector<float> vectors = model.embedder->EmbedTokens(
      body["texts"].get<std::vector<std::vector<Token>>>(), [&] { reporter.Poll(); }, is_urgent);
  Json bits = Json::array();
  for (const float element : vectors) bits.push_back(std::bit_cast<uint32_t>(element));
  reporter.Send({{"bits", std::move(bits)}, {"end", true}});
}

}  // namespace spanwise
