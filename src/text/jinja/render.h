// The part of Jinja that chat templates use for plain chats, set up as `transformers` sets it up.
// It serves only to learn and check a layout when a model is opened: users' text never reaches it.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"

namespace spanwise::jinja {

// What strftime_now() returns, though it tests as undefined: there is no clock.
inline constexpr std::string_view kToday = "\x01today\x01";

// The text that the template `source` makes of `variables`, or nothing if it calls
// raise_exception(). Throws an Error with the cause if it reaches anything that we do not support,
// or if it is far longer, deeper or slower than any real template.
std::optional<std::string> Render(std::string_view source, const Json& variables);

}  // namespace spanwise::jinja
