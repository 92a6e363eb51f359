// What the routes under /v1/worker share. engine/wire.h has the form of their answers.
#pragma once

#include "base/stopwatch.h"
#include "server/routes/routes.h"

namespace spanwise {

// Checks the version of a request's body.
void CheckVersion(const Json& body);

// Throws an Error unless the model is the very one that the client has been told of.
void CheckIdentity(const Catalog::Model& model, const Digest& identity);
// Checks that too.
Engine& EngineOf(const Request& request, const std::string& name, const Digest& identity);

// An empty name stands for the one that is listed. A refusal tells the client's user what to do.
const Catalog::Model& EmbeddingModelOf(const Request& request, const std::string& name);

// Sends a worker's lines, each with the request's figures.
class Reporter {
 public:
  explicit Reporter(Request& request) : request_(request) {}

  void Send(Json line);
  // Throws as the request's poll does, and shows now and then that the server lives.
  void Poll();
  void End() { Send({{"end", true}}); }

 private:
  Request& request_;
  Stopwatch since_line_;
};

}  // namespace spanwise
