// Rank 0 speaks for its island: it tells the IslandProtocol what all of the ranks have achieved.
// It looks at all ranks once for each thing that they achieve, and not once for each message.
#pragma once

#include <deque>
#include <map>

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

  // How many ranks are at each ballot, download or state.
  class RankCounts {
   public:
    void add(Id key) { counts_[key] += 1; }
    void remove(Id key);
    [[nodiscard]] size_t at(Id key) const { return counts_.at(key); }

   private:
    std::map<Id, size_t> counts_;
  };

  void on_done(Time now, Rank& from, const Done& done);
  void on_heartbeat(Time now, Rank& from, Heartbeat heartbeat);
  // Tells the island of the heartbeats that came before, and then makes the change.
  void update(Time now, const std::function<void(IslandProtocol&)>& change);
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
  size_t with_operations_ = 0;
  RankCounts by_ballot_;
  RankCounts by_download_;
  RankCounts by_checksum_;
  size_t unmerged_heartbeats_ = 0;
  Time ticked_;
  std::optional<Time> round_since_;
  Time links_excused_until_{};  // A rank whose data thread is held up answers no pings.
  std::optional<Time> stuck_since_;
  std::string stuck_on_;
  std::optional<Time> terminated_at_;
  std::pair<uint64_t, Time> wait_;  // Since SIGTERM: which operation is pending, and since when.
  uint64_t syncs_ = 0;              // The latest operations that are rounds of a tuned sync().
  bool withdrawn_ = false;
  std::vector<Directive> directives_;
};

}  // namespace zeroband
