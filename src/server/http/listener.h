#pragma once

#include <functional>
#include <list>
#include <string>
#include <thread>

#include "server/http/connection.h"

namespace spanwise {

// Takes connections, and gives each a thread. From its making on, SIGTERM and SIGINT are its own,
// so it must be made before any other thread.
class Listener {
 public:
  static constexpr size_t kMostConnections = 1024;

  struct Rules {
    Connection::Limits limits;
    double drain_seconds = 0;
    // All that a connection past the limit is sent.
    std::string turn_away;
    // Called every second or two, with or without requests.
    std::function<void()> tidy;
  };

  // Takes the address, but lets nobody in yet. Throws an Error if it cannot.
  Listener(const std::string& host, int port);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  bool is_loopback() const { return is_loopback_; }
  bool IsSignalled() const;

  // Says where it listens on standard error. Returns after a signal, once every `serve` has.
  void Run(const Rules& rules, const std::function<void(Connection&)>& serve);

 private:
  struct Client {
    std::atomic<bool> is_gone = false;
    std::jthread thread;
  };

  void Accept(const Rules& rules, const std::function<void(Connection&)>& serve);
  void Drain(double seconds);

  int signals_ = -1;
  int socket_ = -1;
  std::string url_;
  bool is_loopback_ = false;
  Shutdown shutdown_;
  std::list<Client> clients_;
};

}  // namespace spanwise
