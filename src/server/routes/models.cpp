// The routes that show a model, or use it without generating.
#include <array>

#include "engine/job_group.h"
#include "server/routes/routes.h"
#include "span/embeddings.h"

namespace spanwise {
namespace {

constexpr size_t kMostEmbeddings = 2048;
constexpr size_t kMostTextBytes = 2'000'000;

OrderedJson Cards(const Catalog& catalog) {
  OrderedJson cards = OrderedJson::array();
  const auto add = [&](const std::string& name, size_t context) {
    cards.push_back({{"id", name},
                     {"object", "model"},
                     {"created", catalog.started()},
                     {"owned_by", "spanwise"},
                     {"max_model_len", context}});
  };
  for (const Catalog::Model& model : catalog.models())
    add(model.description.name, model.engine->config().context_length);
  if (const std::optional<Catalog::Model>& model = catalog.embedding_model())
    add(model->description.name, model->embedder->most_tokens());
  return cards;
}

std::string Base64(std::span<const std::byte> bytes) {
  constexpr std::string_view kDigits =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  for (size_t at = 0; at < bytes.size(); at += 3) {
    uint32_t bits = 0;
    for (size_t i = at; i < at + 3; ++i)
      bits = bits << 8 | (i < bytes.size() ? uint32_t(bytes[i]) : 0);
    for (size_t i = 0; i < 4; ++i)
      text += at + i <= bytes.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return text;
}

Engine& EngineOf(Fields& fields, const Request& request) {
  return *request.catalog.FindModel(fields.Text("model").value_or("")).engine;
}

}  // namespace

void ListModels(Request& request) {
  request.Reply({{"object", "list"}, {"data", Cards(request.catalog)}});
}

void ShowModel(Request& request) {
  for (const OrderedJson& card : Cards(request.catalog)) {
    if (card["id"] == request.rest) return request.Reply(card);
  }
  throw Refusal(Status::kNotFound, "This server has no model " + Excerpt(request.rest) + ".",
                "model_not_found", "model");
}

void Embed(Request& request) {
  const Body body(request.body);
  Fields fields(body.json);
  Embedder& embedder =
      *request.catalog.FindEmbeddingModel(fields.Text("model").value_or("")).embedder;
  const std::vector<std::string_view> texts = fields.Texts("input", kMostEmbeddings);
  if (texts.empty()) fields.Refuse("input", "must have a text");
  fields.Allow("encoding_format", {"float", "base64"});
  const bool in_base64 = fields.Text("encoding_format") == "base64";
  fields.Allow("dimensions", {embedder.width()});
  fields.Ignore({"user"});
  fields.Finish();
  const std::vector<float> vectors =
      Embeddings(embedder, nullptr, *request.Count(true), request.poll).Of(texts, false);
  OrderedJson data = OrderedJson::array();
  size_t tokens = 0;
  for (const std::string_view text : texts) {
    const auto own = std::span(vectors).subspan(data.size() * embedder.width(), embedder.width());
    data.push_back({{"object", "embedding"},
                    {"index", data.size()},
                    {"embedding", in_base64 ? OrderedJson(Base64(std::as_bytes(own)))
                                            : OrderedJson(std::vector(own.begin(), own.end()))}});
    tokens += embedder.tokenizer().Encode(text).size();
  }
  request.Reply({{"object", "list"},
                 {"data", std::move(data)},
                 {"model", request.catalog.options().settings.embedding_model},
                 {"usage", {{"prompt_tokens", tokens}, {"total_tokens", tokens}}}});
}

void Tokenize(Request& request) {
  const Body body(request.body);
  Fields fields(body.json);
  const Engine& engine = EngineOf(fields, request);
  const std::optional<std::string> text = fields.Text("text");
  if (!text && fields.Take("messages") == nullptr) fields.Refuse("text", "or messages is needed");
  if (text && text->size() > kMostTextBytes) {
    throw Refusal(Status::kTooLarge, "The text has more than " + FormatBytes(kMostTextBytes) + ".",
                  "", "text");
  }
  const Piece piece =
      text ? Piece{*text, engine.tokenizer().Encode(*text)} : ReadChat(fields, engine);
  fields.Finish();
  request.Reply({{"tokens", piece.tokens}, {"text", piece.text}});
}

void Detokenize(Request& request) {
  const Body body(request.body);
  Fields fields(body.json);
  const Engine& engine = EngineOf(fields, request);
  const auto tokens = fields.Tokens("tokens", fields.Need("tokens"), engine.config().vocabulary);
  fields.Finish();
  request.Reply({{"text", engine.tokenizer().Decode(tokens)}});
}

void ReadLogits(Request& request) {
  const Body body(request.body);
  Fields fields(body.json);
  Engine& engine = EngineOf(fields, request);
  const auto tokens = fields.Tokens("tokens", fields.Need("tokens"), engine.config().vocabulary);
  fields.Finish();
  JobGroup group(request.Count(true), request.poll);
  try {
    group.Submit(engine,
                 {{0, engine.Root(request.tenant->engine.tenant()).Extend(tokens), Read{}}});
  } catch (const Error& cause) {
    fields.Refuse("tokens", "cannot be read: ", cause.what());
  }
  request.Reply({{"logits", group.Next().logits}});
}

}  // namespace spanwise
