// Each head goes to one server and stays there while that lives, so a document is sent once and
// read once. Each tail is sent once to each server that needs it.
#include <algorithm>
#include <deque>
#include <map>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "engine/courier.h"
#include "span/caller.h"
#include "span/remote/packer.h"

namespace spanwise {

class RemoteCaller final : public Caller {
 public:
  RemoteCaller(Engine& engine, Setup setup) : fleet_(*engine.fleet()), setup_(std::move(setup)) {}

  int Prepare() override { return fleet_.model().pages; }

  void Run(std::span<const Call> calls, Visit* visit, const Take& take) override {
    Open();
    Batch batch = {calls, take, NumberOf(visit), calls.size()};
    for (size_t i = 0; i < calls.size(); ++i) batch.unplaced.push_back(i);
    const auto load_of = [&](size_t i) {
      return Load{calls[i].head, calls[i].tail->size() + calls[i].asking->pages};
    };
    Drive([&] {
      if (batch.left == 0) return false;
      if (!batch.unplaced.empty()) Place(batch.unplaced, load_of);
      for (const size_t server : Ready()) SendCalls(batch, server);
      return true;
    });
  }

  bool Follow(const Routine& routine, const Parts& parts, Visit* visit,
              const TakeFollowed& take) override {
    Open();
    Trip trip = {routine, parts, take, NumberOf(visit), std::vector<int>(parts.heads.size())};
    for (const Routine::Row& row : routine.rows) {
      for (const int64_t head : row.heads) ++trip.sharers[head];
    }
    std::vector<size_t> unplaced(routine.rows.size());
    std::iota(unplaced.begin(), unplaced.end(), 0);
    Drive([&] {
      if (!unplaced.empty() && Place(unplaced, [&](size_t row) { return LoadOf(trip, row); }))
        PlaceOtherHeads(trip);
      for (const size_t server : Ready()) SendRows(trip, server);
      return !unplaced.empty();
    });
    return trip.is_done;
  }

  void Forget() override {
    homes_.clear();
    for (Session& session : sessions_) session.packer = {};
  }

 private:
  struct Batch {
    std::span<const Call> calls;
    const Take& take;
    uint64_t visit;
    size_t left;
    std::vector<size_t> unplaced;
  };
  struct Trip {
    const Routine& routine;
    const Parts& parts;
    const TakeFollowed& take;
    uint64_t visit;
    // For each head, how many rows have it.
    std::vector<int> sharers;
    bool is_done = true;
  };
  // Of a call or a routine's row: its document, and about how many tokens it takes beside that.
  struct Load {
    const Head* head;
    size_t tokens;
  };
  struct Session {
    uint64_t name = RandomBits();
    uint64_t turns = 0;
    Packer packer;
    std::shared_ptr<Stats> counted = std::make_shared<Stats>();
    // Calls, or a routine's rows.
    std::deque<size_t> queue;
    bool is_asked = false;
  };

  void Open() {
    if (courier_) return;
    courier_.emplace(fleet_, setup_.tally, setup_.poll);
    sessions_ = std::vector<Session>(fleet_.urls().size());
  }

  // Calls `turn` until it has no more to give out, and all that it has is answered.
  void Drive(const std::function<bool()>& turn) {
    try {
      while (turn() || !courier_.value().idle()) courier_.value().Turn();
    } catch (...) {
      courier_.reset();
      throw;
    }
  }

  // The servers that have work waiting, and no request under way.
  std::vector<size_t> Ready() const {
    std::vector<size_t> ready;
    for (size_t server = 0; server < sessions_.size(); ++server) {
      if (!sessions_[server].is_asked && !sessions_[server].queue.empty()) ready.push_back(server);
    }
    return ready;
  }

  uint64_t NumberOf(Visit* visit) {
    std::erase_if(visits_, [](const auto& entry) { return entry.second.expired(); });
    if (visit == nullptr) return 0;
    if (!visit->round_) visit->round_ = std::make_shared<char>();
    for (const auto& [number, round] : visits_) {
      if (round.lock() == visit->round_) return number;
    }
    if (visits_.size() == kMostVisits) visits_.erase(visits_.begin());
    visits_[++last_visit_] = visit->round_;
    return last_visit_;
  }

  // Heads that have no server are dealt out in runs, so that those which begin alike stay together,
  // and so that the servers have equal work. Returns false, and places none, while all are busy.
  bool Place(std::vector<size_t>& unplaced, const std::function<Load(size_t)>& load_of) {
    const std::vector<size_t> available = courier_.value().Available();
    if (available.empty()) return false;
    if (available.size() < sessions_.size()) {
      std::erase_if(homes_, [&](const auto& home) {
        return std::ranges::count(available, home.second) == 0;
      });
    }
    std::ranges::sort(unplaced);
    std::vector<double> loads(sessions_.size());
    std::vector<std::tuple<size_t, const Head*, double>> homeless;
    double total = 0;
    for (const Head* last = nullptr; const size_t index : std::exchange(unplaced, {})) {
      const auto [head, tokens] = load_of(index);
      auto work = static_cast<double>(tokens);
      if (const auto home = homes_.find(head); home != homes_.end()) {
        sessions_[home->second].queue.push_back(index);
        loads[home->second] += work;
      } else {
        const std::vector<Token>& own = head->tokens;
        work +=
            double(own.end() - (last ? std::ranges::mismatch(own, last->tokens).in1 : own.begin()));
        last = head;
        homeless.emplace_back(index, head, work);
      }
      total += work;
    }
    const double share = total / static_cast<double>(available.size());
    const auto least_loaded = [&] {
      return std::ranges::min(available, {}, [&](size_t i) { return loads[i]; });
    };
    // Batches of one document take turns.
    size_t server = available[turn_++ % available.size()];
    for (const auto& [index, head, work] : homeless) {
      if (!homes_.contains(head) && loads[server] > 0 && loads[server] + work / 2 > share)
        server = least_loaded();
      const size_t home = homes_.try_emplace(head, server).first->second;
      sessions_[home].queue.push_back(index);
      loads[home] += work;
    }
    return true;
  }

  static Load LoadOf(const Trip& trip, size_t number) {
    const Routine::Row& row = trip.routine.rows[number];
    // It goes by the document that is most its own, and not by a category that many rows have.
    const auto share = [&](int64_t head) {
      return static_cast<double>(trip.parts.heads[head]->tokens.size()) / trip.sharers[head];
    };
    Load load = {trip.parts.heads[std::ranges::max(row.heads, {}, share)], 0};
    for (const size_t list : row.lists) {
      for (const Routine::Cell cell : trip.routine.lists[list]) {
        if (!Routine::HasPrompt(cell)) continue;
        const Call call = trip.parts.CallOf(trip.routine, {number, 0, Routine::PromptIn(cell)});
        load.tokens += call.tail->size() + call.asking->pages;
      }
    }
    return load;
  }

  // A row's other heads go with it, unless rows of another server have them too. Those stay
  // homeless, so that they are dealt out evenly once it is known which are needed.
  void PlaceOtherHeads(const Trip& trip) {
    std::unordered_map<const Head*, std::optional<size_t>> claims;
    for (size_t server = 0; server < sessions_.size(); ++server) {
      for (const size_t row : sessions_[server].queue) {
        for (const int64_t head : trip.routine.rows[row].heads) {
          std::optional<size_t>& claim =
              claims.try_emplace(trip.parts.heads[head], server).first->second;
          if (claim != server) claim.reset();
        }
      }
    }
    for (const auto& [head, server] : claims) {
      if (server) homes_.try_emplace(head, *server);
    }
  }

  void SendCalls(Batch& batch, size_t server) {
    Session& session = sessions_[server];
    // Each is taken out as it is answered.
    const auto open = std::make_shared<std::vector<std::optional<size_t>>>();
    for (; !session.queue.empty() && !session.packer.IsFull(); session.queue.pop_front()) {
      session.packer.AddCall(batch.calls[session.queue.front()]);
      open->emplace_back(session.queue.front());
    }
    const auto take = [&batch, open](const std::vector<size_t>& call, Reply reply) {
      const size_t index = std::exchange(open->at(call.at(0)), std::nullopt).value();
      --batch.left;
      batch.take(index, std::move(reply));
    };
    Post(server, batch.visit, take, [&batch, &session, open](bool is_done) {
      for (const std::optional<size_t> index : *open) {
        if (index) batch.unplaced.push_back(*index);
      }
      if (!is_done) std::ranges::copy(session.queue, std::back_inserter(batch.unplaced));
    });
  }

  void SendRows(Trip& trip, size_t server) {
    Session& session = sessions_[server];
    const auto is_here = [&](const Head* head) {
      const auto home = homes_.find(head);
      return home != homes_.end() && home->second == server;
    };
    const auto packed = std::make_shared<Packer::Packed>(
        session.packer.AddRows(trip.routine, trip.parts, is_here, session.queue));
    const auto take = [&trip, packed](const std::vector<size_t>& call, Reply reply) {
      trip.take(packed->CallAt(call), std::move(reply));
    };
    Post(server, trip.visit, take, [&trip](bool is_done) { trip.is_done &= is_done; });
  }

  // Sends what the server's packer has.
  void Post(size_t server, uint64_t visit,
            const std::function<void(const std::vector<size_t>&, Reply)>& take,
            const std::function<void(bool)>& end) {
    Session& session = sessions_[server];
    AskRequest request = session.packer.Take();
    request.session = session.name;
    request.turn = session.turns++;
    request.shares_prefixes = setup_.shares_prefixes;
    request.visit = visit;
    for (const auto& [number, _] : visits_) request.visits.push_back(number);
    const auto on_line = [this, take](const Json& line) {
      for (auto& [call, score, text, is_cut] : line.value("replies", std::vector<WireReply>())) {
        setup_.tally->AddServedCall();
        setup_.tally->NoteAnswer();
        take(call, {score, std::move(text), is_cut});
      }
    };
    const auto on_end = [&session, end](bool is_done) {
      session.is_asked = false;
      end(is_done);
      if (!is_done) session = {};
    };
    session.is_asked = true;
    const ServedModel& model = fleet_.model();
    courier_.value().Send({server,
                           "ask",
                           {{"model", model.name}, {"identity", model.identity}, {"ask", request}},
                           std::nullopt,
                           session.counted,
                           on_line,
                           on_end});
  }

  Fleet& fleet_;
  const Setup setup_;
  std::vector<Session> sessions_;
  std::optional<Courier> courier_;
  std::unordered_map<const Head*, size_t> homes_;
  size_t turn_ = 0;
  std::map<uint64_t, std::weak_ptr<char>> visits_;
  uint64_t last_visit_ = 0;
};

std::unique_ptr<Caller> NewRemoteCaller(Engine& engine, Caller::Setup setup) {
  return std::make_unique<RemoteCaller>(engine, std::move(setup));
}

}  // namespace spanwise
