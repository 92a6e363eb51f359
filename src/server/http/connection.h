#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "server/http/refusal.h"

namespace spanwise {

// How far the server has come in stopping.
struct Shutdown {
  // Becomes readable once no new request is taken.
  int descriptor = -1;
  std::atomic<bool> is_draining = false;
  // The requests under way have had their time.
  std::atomic<bool> is_cutting = false;
};

// One client's socket, with the request that it is at. Every call throws a Refusal if the client
// has left, is too slow or does not speak HTTP. For one thread at a time.
class Connection {
 public:
  static constexpr uint32_t kMostHeadBytes = 16'000;

  struct Limits {
    int64_t most_body_bytes = 0;
    // Before a request, and for a client to send one or to take more of its answer.
    int idle_seconds = 0;
    int patience_seconds = 0;
  };

  // Owns `socket`. `shutdown` must outlive this.
  Connection(int socket, const Shutdown& shutdown, const Limits& limits);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // Waits for the first byte of another request, and returns whether there is one.
  bool AwaitRequest();
  void ReadHead();
  std::string_view method() const;
  std::string_view target() const;
  std::optional<std::string_view> Header(std::string_view name) const;
  std::string ReadBody();

  // Only throws, if the request should stop.
  void Check() const;

  // A whole answer. Each of `headers` ends its line.
  void Send(Status status, std::string_view type, std::string_view body,
            std::string_view headers = "");
  // A part of a 200. The first gives the type.
  void Stream(std::string_view type, std::string_view part);
  bool is_streaming() const { return is_streaming_; }
  void EndStream();

  bool is_draining() const { return shutdown_.is_draining; }

 private:
  struct Parser;

  bool Wait(short event, double seconds) const;
  bool AwaitRoom() const;
  void Receive();
  void Parse(bool with_body);
  std::string HeadOf(Status status, std::string_view type);
  void Write(std::string_view bytes);

  const int socket_;
  const Shutdown& shutdown_;
  const Limits limits_;
  std::unique_ptr<Parser> parser_;
  std::string unparsed_;
  bool is_streaming_ = false;
  bool goes_on_ = true;
};

}  // namespace spanwise
