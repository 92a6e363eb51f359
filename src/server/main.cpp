// spanwise-server. docs/server.md is its manual.
#include <malloc.h>

#include <iostream>

#include "base/resources.h"
#include "server/http/listener.h"
#include "server/service.h"

namespace spanwise {
namespace {

struct Stopped : std::exception {};

// glibc makes eight heaps for each core of the machine, and spreads the connections' threads over
// them. Each grows to the most that its own threads have ever needed at once.
void LimitHeaps() {
#ifdef __GLIBC__
  mallopt(M_ARENA_MAX, UsableCores());
#endif
}

// By itself, glibc gives back only what is free at the very end of a heap.
void ReturnFreeMemory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void Serve(const ServerOptions& options) {
  LimitHeaps();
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
      .tidy = [&] {
        catalog.DropExpiredStatements();
        ReturnFreeMemory();
      }};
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
