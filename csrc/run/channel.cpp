#include "run/channel.h"

namespace zeroband {
namespace {

constexpr Time kTick{25};
constexpr Time kHubBeat{200};

NodeConfig node_config(const IslandConfig& config) {
  const Profile& profile = config.profile;
  return {config.run,
          {.id = profile.id, .name = profile.name, .address = profile.addresses.at(0)},
          config.seeds,
          config.holds_seed,
          Time(profile.heartbeat_timeout_ms)};
}

class Hub final : public Channel {
 public:
  Hub(Loop& loop, const Security& security, const IslandConfig& config, Deliver deliver)
      : loop_(loop),
        island_(config.profile.id),
        deliver_(std::move(deliver)),
        spokes_(config.siblings.size()),
        node_(node_config(config), Member(config.profile, config.index_wish), clock_now()),
        leader_(node_, config.profile, clock_now()),
        switchboard_(loop, security, node_, [this] { direct(); }),
        ticker_(loop, kTick, [this] {
          leader_.tick(clock_now());
          switchboard_.flush();
          for (Spoke& spoke : spokes_) {
            if (spoke.mailbox) spoke.mailbox->keep_alive(kHubBeat);
          }
        }) {
    switchboard_.flush();
  }

  void tell_leader(RankMessage message) override { hear(0, std::move(message)); }

  void accept(const Opened& opened) override {
    const Greeting& greeting = opened.greeting;
    if (greeting.purpose == Purpose::control) return switchboard_.accept(opened.stream);
    const uint32_t rank = greeting.from_rank;
    if (greeting.from_island != island_ || rank == 0 || rank >= spokes_.size() ||
        !spokes_[rank].backlog) {
      return;
    }
    Spoke& spoke = spokes_[rank];
    spoke.mailbox.emplace(loop_, opened.stream,
                          Mailbox::Handlers{[this, rank](std::string_view text) {
                                              hear(rank, from_json<RankMessage>(text));
                                            },
                                            [this, rank](Setback, const std::string&) {
                                              spokes_[rank].mailbox.reset();
                                              leader_.on_exit(clock_now(), rank);
                                              switchboard_.flush();
                                            }});
    for (const std::string& text : spoke.backlog.value()) spoke.mailbox->send(text);
    spoke.backlog.reset();
  }

  void update_member(const std::function<void(Member&)>& change) override {
    node_.update(clock_now(), change);
    switchboard_.flush();
  }

  void leave() override {
    node_.leave(clock_now());
    switchboard_.flush();
    switchboard_.hang_up_all();
    for (Spoke& spoke : spokes_) {
      if (spoke.mailbox) spoke.mailbox->finish();
    }
  }

  [[nodiscard]] bool drained() const override {
    return switchboard_.drained() &&
           std::ranges::none_of(spokes_, [](const Spoke& s) { return s.mailbox.has_value(); });
  }

 private:
  struct Spoke {
    std::optional<Mailbox> mailbox;
    std::optional<std::vector<std::string>> backlog{std::in_place};  // Until the rank connects.
  };

  void hear(uint32_t rank, RankMessage message) {
    leader_.on_message(clock_now(), rank, std::move(message));
    switchboard_.flush();
  }

  void direct() {
    for (Directive& directive : leader_.take_directives()) {
      const std::string text = spokes_.size() > 1 ? to_json(directive) : "";
      for (Spoke& spoke : std::span(spokes_).subspan(1)) {
        if (spoke.mailbox) spoke.mailbox->send(text);
        if (spoke.backlog) spoke.backlog->push_back(text);
      }
      deliver_(std::move(directive));
    }
  }

  Loop& loop_;
  Id island_;
  Deliver deliver_;
  std::vector<Spoke> spokes_;
  Node node_;
  Leader leader_;
  Switchboard switchboard_;
  Ticker ticker_;
};

class Rim final : public Channel {
 public:
  Rim(Loop& loop, const Security& security, const IslandConfig& config, Deliver deliver)
      : deliver_(std::move(deliver)),
        heartbeat_timeout_(config.profile.heartbeat_timeout_ms),
        round_timeout_(config.profile.round_timeout_ms),
        ticker_(loop, kHubBeat, [this] { watch_hub(); }) {
    const Id island = config.profile.id;
    const std::string& address = config.siblings.at(0);
    mailbox_.emplace(
        loop, security, address, Greeting{Purpose::channel, config.rank, 0, 0, island, island},
        Mailbox::Handlers{[this](std::string_view text) { deliver_(from_json<Directive>(text)); },
                          [this, address](Setback, const std::string& detail) {
                            const std::string what = mailbox_.value().connected()
                                                         ? "has exited"
                                                         : "cannot be reached at " + address;
                            deliver_(Halt{"rank 0 of this island " + what + " (" + detail + ")"});
                            mailbox_.reset();
                          }});
  }

  void tell_leader(RankMessage message) override {
    if (mailbox_) mailbox_->send(to_json(message));
  }
  void leave() override { mailbox_.reset(); }
  [[nodiscard]] bool drained() const override { return true; }

 private:
  // Silence is counted in ticks, which stop when this process does.
  void watch_hub() {
    if (!mailbox_) return;
    const bool was_silent = silence_ > heartbeat_timeout_;
    silence_ = mailbox_->heard() == heard_ ? silence_ + kHubBeat : Time(0);
    heard_ = mailbox_->heard();
    const std::string awaited = "rank 0 of this island, which is silent";
    if (was_silent != (silence_ > heartbeat_timeout_)) {
      deliver_(Notice{was_silent ? "" : awaited, true});
    }
    if (silence_ > heartbeat_timeout_ + round_timeout_) deliver_(Halt{gave_up_on(awaited)});
  }

  Deliver deliver_;
  Time heartbeat_timeout_;
  Time round_timeout_;
  Time heard_{};
  Time silence_{};
  std::optional<Mailbox> mailbox_;
  Ticker ticker_;
};

}  // namespace

std::unique_ptr<Channel> open_channel(Loop& loop, const Security& security,
                                      const IslandConfig& config, Channel::Deliver deliver) {
  if (config.rank == 0) return std::make_unique<Hub>(loop, security, config, std::move(deliver));
  return std::make_unique<Rim>(loop, security, config, std::move(deliver));
}

}  // namespace zeroband
