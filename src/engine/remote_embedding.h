#pragma once

#include <span>
#include <vector>

#include "base/poll.h"
#include "base/token.h"
#include "engine/fleet.h"

namespace spanwise {

// Embedder::EmbedTokens, shared out among the servers of an embedding model of this width. What one
// leaves undone goes to the others.
std::vector<float> EmbedOnServers(Fleet& fleet, std::span<const std::vector<Token>> texts,
                                  size_t width, bool is_urgent, const Poll& poll);

}  // namespace spanwise
