#pragma once

#include <memory>

#include "backend/backend.h"

namespace spanwise {

// Computes nothing: every logit is 0. It shows what the rest of the engine costs.
std::unique_ptr<Backend> NewNullBackend();

}  // namespace spanwise
