#include "engine/remote_embedding.h"

#include <algorithm>
#include <bit>
#include <deque>

#include "base/error.h"
#include "engine/courier.h"
#include "engine/wire.h"

namespace spanwise {
namespace {

// A server has one part to go on with while the answer to another travels.
constexpr int kMostOpenParts = 2;

}  // namespace

std::vector<float> EmbedOnServers(Fleet& fleet, std::span<const std::vector<Token>> texts,
                                  size_t width, bool is_urgent, const Poll& poll) {
  if (texts.empty()) return {};
  const size_t servers = fleet.CountLiving();
  const size_t part_texts = std::min((texts.size() + servers - 1) / servers, kMostWireTexts);
  // The first text of each part that no server has.
  std::deque<size_t> unsent;
  for (size_t first = 0; first < texts.size(); first += part_texts) unsent.push_back(first);
  std::vector<float> vectors(texts.size() * width);
  std::vector<int> open(fleet.urls().size());
  Courier courier(fleet, std::make_shared<Tally>(), poll);

  const auto send = [&](size_t first, size_t server) {
    const auto part = texts.subspan(first, std::min(part_texts, texts.size() - first));
    const auto take = [&, first, server, size = part.size() * width](const Json& line) {
      if (!line.contains("end")) return;
      const auto bits = line.at("bits").get<std::vector<uint32_t>>();
      if (bits.size() != size)
        throw Error("The answer of ", fleet.urls()[server], " has the wrong number of vectors.");
      std::ranges::transform(bits, &vectors[first * width],
                             [](uint32_t element) { return std::bit_cast<float>(element); });
    };
    ++open[server];
    courier.Send({.server = server,
                  .route = "embed",
                  .body = {{"model", fleet.model().name},
                           {"identity", fleet.model().identity},
                           {"is_urgent", is_urgent},
                           {"texts", std::vector(part.begin(), part.end())}},
                  .on_line = take,
                  .on_end = [&, first, server](bool is_done) {
                    --open[server];
                    if (!is_done) unsent.push_front(first);
                  }});
  };

  // Ties go by the first text, so that calls of one part do not all take the same server.
  const uint64_t salt = DigestOf(Json(texts.front()).dump()).low;
  while (!unsent.empty() || !courier.idle()) {
    for (; !unsent.empty(); unsent.pop_front()) {
      const std::vector<size_t> available = courier.Available();
      const auto best = std::ranges::min_element(available, {}, [&](size_t server) {
        return std::pair(open[server], HashPair(salt, server));
      });
      if (best == available.end() || open[*best] == kMostOpenParts) break;
      send(unsent.front(), *best);
    }
    courier.Turn();
  }
  return vectors;
}

}  // namespace spanwise
