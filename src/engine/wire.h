// What a fleet and its servers both need of the routes under /v1/worker. For source files only.
//
// A request is a JSON object. Its answer is lines of JSON, among which those with only "stats" show
// that the server lives. These count on from the start of the connection's session. The last line
// is {"end": true} or {"error": message}.
#pragma once

#include "base/json.h"
#include "engine/fingerprint.h"
#include "engine/fleet.h"
#include "engine/tally.h"

namespace spanwise {

// Raise it with any change to those routes, or to what a server computes for the same request.
inline constexpr int kWireVersion = 2;

// In one request to embed.
inline constexpr size_t kMostWireTexts = 32;

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Digest, low, high)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Peaks, products, attention, bandwidth)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CostModel::Machine, peaks, weight_bytes, page_bytes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ServedModel, name, fingerprint, identity, precision, pages,
                                   step_tokens, machine)
// The client counts the calls itself, as their answers arrive.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Stats, requested_tokens, fresh_tokens, regret_tokens,
                                   generated_tokens, model_seconds, speed_of_light_seconds)

}  // namespace spanwise
