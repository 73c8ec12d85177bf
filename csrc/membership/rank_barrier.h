// Rank 0 speaks for its island: it tells the IslandProtocol what all of the ranks have achieved.
#pragma once

#include <deque>

#include "membership/election.h"

namespace zeroband {

class RankBarrier {
 public:
  RankBarrier(Election& election, const Profile& profile, Time now);

  void on_message(Time now, uint32_t rank, RankMessage message);
  void on_exit(Time now, uint32_t rank);
  void tick(Time now);
  // For every rank, in order.
  std::vector<Directive> take_directives();

 private:
  struct Rank {
    Time heard{};
    std::deque<Operation> operations;  // Those that some other rank has not sent yet.
    std::vector<Done> done;            // For the pending operation and the concurrent call.
    Fetched fetched;
    Checksum checksum;
    Heartbeat heartbeat;
  };

  void merge_operations(Time now);
  void merge_votes(Time now, Id ballot);
  void merge_downloads(Time now, uint64_t serial);
  void merge_heartbeats(Time now);
  void merge_checksums(Id state);
  void heed_sigterm(Time now);
  // In words, which ranks keep the island out of the run, or keep it waiting; empty if none do.
  [[nodiscard]] std::string faulty_rank(Time now) const;
  [[nodiscard]] std::string stragglers() const;

  Election& election_;
  Id island_;
  Time heartbeat_timeout_;
  Time round_timeout_;
  std::vector<Rank> ranks_;
  Time ticked_;
  Time links_excused_until_{};  // A rank whose data thread is held up answers no pings.
  std::optional<Time> stuck_since_;
  std::string stuck_on_;
  std::optional<Time> terminated_at_;
  std::pair<uint64_t, Time> wait_;  // Since SIGTERM: which operation is pending, and since when.
  bool withdrawn_ = false;
  std::vector<Directive> directives_;
};

}  // namespace zeroband
