#include "engine/courier.h"

#include <utility>

#include "base/error.h"
#include "engine/wire.h"
#include "text/unicode.h"

namespace spanwise {
namespace {

constexpr int kSessionLost = 409;
constexpr int kBusy = 429;
constexpr double kBusyRestSeconds = 0.5;
constexpr double kMostBusySeconds = 600;

// Ours has the message in OpenAI's shape, but a proxy's may be anything.
std::string CauseOf(const HttpClient::Ending& ending) {
  if (ending.status == 0) return ending.text;
  if (ending.status == 200) return "its answer is cut short";
  const Json body = Json::parse(ending.text.substr(0, 10'000), nullptr, false);
  const Json::json_pointer message("/error/message");
  if (body.is_object() && body.contains(message) && body[message].is_string()) return body[message];
  return Concatenate("HTTP status ", ending.status, ", with ", Excerpt(RepairUtf8(ending.text)));
}

}  // namespace

Courier::Courier(Fleet& fleet, std::shared_ptr<Tally> tally, Poll poll)
    : fleet_(fleet),
      tally_(std::move(tally)),
      poll_(std::move(poll)),
      servers_(fleet.urls().size()) {}

std::vector<size_t> Courier::Available() const {
  std::vector<size_t> living;
  std::string failures;
  for (size_t i = 0; i < servers_.size(); ++i) {
    if (servers_[i].failure.empty()) living.push_back(i);
    failures += Concatenate(i > 0 ? "; " : "", fleet_.urls()[i], ": ", servers_[i].failure);
  }
  if (living.empty()) throw Error("No server of the endpoint answers (", failures, ").");
  // Those that have failed before are the last resort.
  std::vector<size_t> available = living;
  std::erase_if(available, [&](size_t i) { return fleet_.HasFailed(i); });
  if (available.empty()) available = living;
  std::erase_if(available, [&](size_t i) {
    return servers_[i].since_first_busy && servers_[i].since_last_busy.Seconds() < kBusyRestSeconds;
  });
  return available;
}

HttpClient::Request Courier::PostOf(size_t server, const std::string& route, Json body) const {
  body["version"] = kWireVersion;
  HttpClient::Request post = {fleet_.urls()[server] + "/v1/worker/" + route, {}, body.dump()};
  if (!fleet_.api_key().empty()) post.headers = {"Authorization: Bearer " + fleet_.api_key()};
  return post;
}

void Courier::Probe(size_t server) {
  HttpClient::Request post =
      PostOf(server, "model", {{"model", fleet_.model().name}, {"embeds", fleet_.embeds()}});
  post.on_line = [this, server](std::string_view /*line*/) { fleet_.NoteAnswer(server); };
  post.on_end = [this, server](const HttpClient::Ending& /*ending*/) {
    servers_[server].is_probed = false;
  };
  servers_[server].is_probed = true;
  client_.Post(std::move(post));
}

void Courier::Send(Request request) {
  const std::string& url = fleet_.urls()[request.server];
  HttpClient::Request post = PostOf(request.server, request.route, std::exchange(request.body, {}));
  if (request.affinity) post.headers.push_back("X-Spanwise-Affinity: " + Hex(*request.affinity));
  const auto is_done = std::make_shared<bool>(false);
  post.on_line = [this, request, is_done, &url](std::string_view text) {
    const Json line = ParseJson(text, "The answer of " + url);
    try {
      if (line.contains("error")) throw Error(line["error"].get<std::string>());
      if (line.contains("stats")) Count(line["stats"], *request.counted);
      *is_done = line.contains("end");
      if (line.size() > line.count("stats")) {
        for (Server& server : servers_) server.failure.clear();
      }
      request.on_line(line);
    } catch (const Json::exception& error) {
      throw Error("The answer of ", url, " is not a spanwise server's: ", Describe(error), ".");
    }
  };
  post.on_end = [this, request, is_done](const HttpClient::Ending& ending) {
    if (ending.status != kBusy) servers_[request.server].since_first_busy.reset();
    *is_done ? fleet_.NoteAnswer(request.server) : NoteUndone(request.server, ending);
    --open_;
    request.on_end(*is_done);
  };
  ++open_;
  client_.Post(std::move(post));
}

void Courier::Count(const Stats& now, Stats& counted) {
  Stats change = now.Since(std::exchange(counted, now));
  // The servers work side by side.
  change.model_seconds /= fleet_.CountLiving();
  change.speed_of_light_seconds /= fleet_.CountLiving();
  tally_->AddServed(change);
}

void Courier::NoteUndone(size_t server, const HttpClient::Ending& ending) {
  Server& state = servers_[server];
  if (ending.status == kSessionLost) return;
  if (ending.status == kBusy) {
    state.since_last_busy = {};
    if (!state.since_first_busy) state.since_first_busy.emplace();
    if (state.since_first_busy->Seconds() < kMostBusySeconds) return;
  } else if (ending.status >= 300 && ending.status < 500) {
    throw Error("The server ", fleet_.urls()[server], " refuses the request: ", CauseOf(ending));
  }
  state.failure = CauseOf(ending);
  state.since_first_busy.reset();
  fleet_.NoteFailure(server);
}

void Courier::Turn() {
  poll_();
  for (size_t server = 0; server < servers_.size(); ++server) {
    if (!servers_[server].is_probed && fleet_.TakeProbe(server)) Probe(server);
  }
  client_.Turn();
  tally_->CheckBudget();
}

}  // namespace spanwise
