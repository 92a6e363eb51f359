#include "server/http/connection.h"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/status.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cerrno>

#include "base/stopwatch.h"

namespace spanwise {
namespace {

namespace http = boost::beast::http;

constexpr size_t kReadBytes = 16 << 10;
// A request has a second more to arrive for each so many bytes.
constexpr double kSlowestRate = 10'000;
constexpr double kLingerSeconds = 5;
constexpr double kGlanceSeconds = 0.1;
// For a client to take the end of an answer that a stop has cut.
constexpr double kLastSeconds = 1;

std::string_view ViewOf(boost::beast::string_view text) { return {text.data(), text.size()}; }

// What has been written to the socket, and its client has not yet taken.
int UntakenBytes(int socket) {
  int bytes = 0;
  ioctl(socket, SIOCOUTQ, &bytes);
  return bytes;
}

Refusal Left() { return {Status::kClientLeft, "The client has left."}; }

}  // namespace

struct Connection::Parser : http::request_parser<http::string_body> {
  // HTTP/1.0 ends a stream by closing.
  bool HasChunks() const { return get().version() >= 11; }

  // Since the request's first byte.
  Stopwatch watch;
  double earned_seconds = 0;
};

Connection::Connection(int socket, const Shutdown& shutdown, const Limits& limits)
    : socket_(socket), shutdown_(shutdown), limits_(limits) {}

// Closing with unread bytes resets the connection, and the client would never see the answer.
Connection::~Connection() {
  if (parser_ && !parser_->is_done()) {
    shutdown(socket_, SHUT_WR);
    const Stopwatch watch;
    while (Wait(POLLIN, kLingerSeconds - watch.Seconds()) &&
           recv(socket_, nullptr, 1 << 20, MSG_TRUNC) > 0) {
    }
  }
  close(socket_);
}

bool Connection::Wait(short event, double seconds) const {
  pollfd wanted = {socket_, event, 0};
  for (const Stopwatch watch; watch.Seconds() < seconds;) {
    if (poll(&wanted, 1, 200) > 0) return true;
    if (shutdown_.is_cutting) seconds = std::min(seconds, kLastSeconds);
  }
  return false;
}

// A full socket becomes writable only once a third of it has gone, which can be megabytes. So the
// client has the patience anew whenever it takes anything.
bool Connection::AwaitRoom() const {
  int untaken = UntakenBytes(socket_);
  for (Stopwatch watch; watch.Seconds() < limits_.patience_seconds;) {
    if (shutdown_.is_cutting) return Wait(POLLOUT, kLastSeconds);
    if (Wait(POLLOUT, kGlanceSeconds)) return true;
    if (const int now = UntakenBytes(socket_); std::exchange(untaken, now) != now) watch = {};
  }
  return false;
}

bool Connection::AwaitRequest() {
  if (!goes_on_) return false;
  parser_.reset();
  std::array<pollfd, 2> wanted = {{{socket_, POLLIN, 0}, {shutdown_.descriptor, POLLIN, 0}}};
  if (unparsed_.empty()) {
    poll(wanted.data(), wanted.size(), 1000 * limits_.idle_seconds);
    char first = 0;
    if (recv(socket_, &first, 1, MSG_PEEK) != 1) return false;
  }
  parser_ = std::make_unique<Parser>();
  parser_->header_limit(kMostHeadBytes);
  parser_->body_limit(limits_.most_body_bytes);
  goes_on_ = is_streaming_ = false;
  return true;
}

void Connection::Receive() {
  const double behind = std::max(parser_->watch.Seconds() - parser_->earned_seconds, 0.0);
  if (!Wait(POLLIN, limits_.patience_seconds - behind)) {
    Check();
    throw Refusal(Status::kTimeout, "The request came too slowly.");
  }
  if (shutdown_.is_cutting) Check();
  // Not cleared, so that a connection's memory is only what its requests fill.
  std::array<char, kReadBytes> bytes;
  const ssize_t count = recv(socket_, bytes.data(), bytes.size(), 0);
  if (count <= 0) throw Left();
  unparsed_.append(bytes.data(), count);
  parser_->earned_seconds += static_cast<double>(count) / kSlowestRate;
}

void Connection::Parse(bool with_body) {
  for (bool is_hungry = unparsed_.empty();
       !(with_body ? parser_->is_done() : parser_->is_header_done());) {
    if (is_hungry) Receive();
    boost::beast::error_code failure;
    parser_->eager(with_body);
    unparsed_.erase(0, parser_->put(boost::asio::buffer(unparsed_), failure));
    is_hungry = failure == http::error::need_more || unparsed_.empty();
    if (failure == http::error::body_limit) {
      throw Refusal(Status::kTooLarge, "The request's body has more than " +
                                           FormatCount(limits_.most_body_bytes) + " bytes.");
    }
    if (failure == http::error::header_limit || (is_hungry && unparsed_.size() > kMostHeadBytes)) {
      throw Refusal(Status::kHeadTooLarge, "The request's headers have more than " +
                                               FormatCount(kMostHeadBytes) + " bytes.");
    }
    if (failure && failure != http::error::need_more)
      throw Refusal(Status::kBadRequest, "The request is not HTTP: " + failure.message() + ".");
  }
}

void Connection::ReadHead() { Parse(false); }

std::string_view Connection::method() const { return ViewOf(parser_->get().method_string()); }
std::string_view Connection::target() const { return ViewOf(parser_->get().target()); }

std::optional<std::string_view> Connection::Header(std::string_view name) const {
  const auto found = parser_->get().find(boost::beast::string_view(name.data(), name.size()));
  if (found == parser_->get().end()) return std::nullopt;
  return ViewOf(found->value());
}

std::string Connection::ReadBody() {
  if (boost::beast::iequals(parser_->get()[http::field::expect], "100-continue"))
    Write("HTTP/1.1 100 Continue\r\n\r\n");
  Parse(true);
  return std::move(parser_->get().body());
}

void Connection::Check() const {
  if (shutdown_.is_cutting) throw Refusal(Status::kUnavailable, "The server is stopping.");
  pollfd wanted = {socket_, POLLRDHUP, 0};
  if (poll(&wanted, 1, 0) > 0) throw Left();
}

// Without its closing blank line.
std::string Connection::HeadOf(Status status, std::string_view type) {
  goes_on_ =
      parser_->is_done() && parser_->keep_alive() && parser_->HasChunks() && !shutdown_.is_draining;
  const auto number = static_cast<unsigned>(status);
  return Concatenate("HTTP/1.1 ", number, " ", http::obsolete_reason(http::int_to_status(number)),
                     "\r\nContent-Type: ", type, "\r\nX-Content-Type-Options: nosniff\r\n",
                     goes_on_ ? "" : "Connection: close\r\n");
}

void Connection::Write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      bytes.remove_prefix(count);
    } else if (errno != EAGAIN || !AwaitRoom()) {
      goes_on_ = false;
      throw Left();
    }
  }
}

void Connection::Send(Status status, std::string_view type, std::string_view body,
                      std::string_view headers) {
  Write(Concatenate(HeadOf(status, type), headers, "Content-Length: ", body.size(), "\r\n\r\n",
                    method() == "HEAD" ? "" : body));
}

void Connection::Stream(std::string_view type, std::string_view part) {
  std::string head;
  if (!std::exchange(is_streaming_, true)) {
    head = HeadOf(Status::kOk, type) + "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n" +
           (parser_->HasChunks() ? "Transfer-Encoding: chunked\r\n\r\n" : "\r\n");
  }
  Write(parser_->HasChunks() ? Concatenate(head, std::hex, part.size(), "\r\n", part, "\r\n")
                             : head.append(part));
}

void Connection::EndStream() {
  if (parser_->HasChunks()) Write("0\r\n\r\n");
}

}  // namespace spanwise
