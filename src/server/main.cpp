// spanwise-server. docs/server.md is its manual.
#include <iostream>

#include "server/http/listener.h"
#include "server/service.h"

namespace spanwise {
namespace {

struct Stopped : std::exception {};

void Serve(const ServerOptions& options) {
  Listener listener(options.host, options.port);
  if (!listener.is_loopback() && options.api_keys.empty() && !options.is_open) {
    throw Error("Anyone who can reach ", options.host, " could use the server. Give --api-key, or ",
                "--no-auth if something else keeps others out.");
  }
  Catalog catalog(options, [&] {
    if (listener.IsSignalled()) throw Stopped();
  });
  Service service(catalog, listener.is_loopback());
  const Listener::Rules rules = {
      .limits = {options.most_body_bytes, options.idle_seconds, options.patience_seconds},
      .drain_seconds = double(options.drain_seconds),
      .turn_away = Service::TurnAway(),
      .tidy = [&] { catalog.DropExpiredStatements(); }};
  listener.Run(rules, [&](Connection& connection) { service.Serve(connection); });
}

}  // namespace
}  // namespace spanwise

int main(int count, char** arguments) try {
  if (const auto options = spanwise::ReadOptions(count, arguments)) spanwise::Serve(*options);
} catch (const spanwise::Stopped&) {
  return 0;
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << '\n';
  return 1;
}
