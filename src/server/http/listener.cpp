#include "server/http/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <iostream>
#include <utility>

#include "base/stopwatch.h"

namespace spanwise {
namespace {

void TurnOn(int socket, int level, int option) {
  const int on = 1;
  setsockopt(socket, level, option, &on, sizeof on);
}

bool IsReadable(int descriptor, int milliseconds) {
  pollfd wanted = {descriptor, POLLIN, 0};
  return poll(&wanted, 1, milliseconds) > 0;
}

}  // namespace

Listener::Listener(const std::string& host, int port) {
  sigset_t stops;
  sigemptyset(&stops);
  sigaddset(&stops, SIGTERM);
  sigaddset(&stops, SIGINT);
  pthread_sigmask(SIG_BLOCK, &stops, nullptr);
  signals_ = signalfd(-1, &stops, SFD_CLOEXEC);
  shutdown_.descriptor = eventfd(0, EFD_CLOEXEC);
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);

  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int failure = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found))
    throw Error("Cannot listen on ", Excerpt(host), ": ", gai_strerror(failure), ".");
  const std::shared_ptr<addrinfo> address(found, freeaddrinfo);
  socket_ = socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  TurnOn(socket_, SOL_SOCKET, SO_REUSEADDR);
  if (bind(socket_, address->ai_addr, address->ai_addrlen) != 0)
    throw Error("Cannot listen on ", host, ", port ", port, ": ", std::strerror(errno), ".");

  std::array<char, NI_MAXHOST> number = {};
  std::array<char, NI_MAXSERV> service = {};
  getsockname(socket_, address->ai_addr, &address->ai_addrlen);
  getnameinfo(address->ai_addr, address->ai_addrlen, number.data(), number.size(), service.data(),
              service.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  const std::string name = number.data();
  is_loopback_ = name.starts_with("127.") || name == "::1";
  url_ = Concatenate("http://", address->ai_family == AF_INET6 ? "[" + name + "]" : name, ":",
                     service.data());
}

Listener::~Listener() {
  shutdown_.is_cutting = true;
  eventfd_write(shutdown_.descriptor, 1);
  clients_.clear();
  for (const int descriptor : {socket_, signals_, shutdown_.descriptor}) close(descriptor);
}

bool Listener::IsSignalled() const { return IsReadable(signals_, 0); }

void Listener::Run(const Rules& rules, const std::function<void(Connection&)>& serve) {
  if (listen(socket_, SOMAXCONN) != 0)
    throw Error("Cannot listen on ", url_, ": ", std::strerror(errno), ".");
  std::cerr << "Listening on " + url_ + "\n";
  for (Stopwatch since_tidy; !IsSignalled();) {
    std::array<pollfd, 2> wanted = {{{socket_, POLLIN, 0}, {signals_, POLLIN, 0}}};
    poll(wanted.data(), wanted.size(), 1000);
    clients_.remove_if([](const Client& client) { return client.is_gone.load(); });
    if (wanted[0].revents != 0) Accept(rules, serve);
    if (since_tidy.Seconds() < 1) continue;
    rules.tidy();
    since_tidy = {};
  }
  close(std::exchange(socket_, -1));
  Drain(rules.drain_seconds);
}

void Listener::Accept(const Rules& rules, const std::function<void(Connection&)>& serve) {
  const int socket = accept4(socket_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  // Without descriptors, the client stays in the queue.
  if (socket < 0) return std::this_thread::sleep_for(std::chrono::milliseconds(10));
  TurnOn(socket, IPPROTO_TCP, TCP_NODELAY);
  if (clients_.size() < kMostConnections) {
    Client& client = clients_.emplace_back();
    try {
      client.thread = std::jthread([this, socket, &client, &rules, &serve] {
        {
          Connection connection(socket, shutdown_, rules.limits);
          serve(connection);
        }
        client.is_gone = true;
      });
      return;
    } catch (const std::system_error&) {
      clients_.pop_back();
    }
  }
  send(socket, rules.turn_away.data(), rules.turn_away.size(), MSG_NOSIGNAL);
  recv(socket, nullptr, 1 << 20, MSG_TRUNC);
  close(socket);
}

// A second signal ends the wait.
void Listener::Drain(double seconds) {
  signalfd_siginfo first = {};
  if (read(signals_, &first, sizeof first) < 0) seconds = 0;
  shutdown_.is_draining = true;
  eventfd_write(shutdown_.descriptor, 1);
  for (const Stopwatch watch;
       !clients_.empty() && watch.Seconds() < seconds && !IsReadable(signals_, 20);)
    clients_.remove_if([](const Client& client) { return client.is_gone.load(); });
  shutdown_.is_cutting = true;
  clients_.clear();
}

}  // namespace spanwise
