// An emulated internet: one TUN device in each network namespace, and this loop between them.
// TCP is the kernel's own. Packets of up to 64 KB cross whole, so one core keeps up with 1 Gbit/s.
//
// Host n has the addresses 10.77.0.n and fd77::n. Commands come on stdin, and each is answered:
//   host N NAMESPACE_FILE
//   link N BITS_PER_SECOND DELAY_MICROSECONDS LOSS   N's rate each way; delay and loss of its sends
//   queue N SECONDS        N's link drops a packet that would wait for longer; 0.1 at first
//   narrow A B BYTES       packets from A to B that are longer than this are dropped
//   firewall N             N accepts no connections, except at mapped ports
//   map N OUTER INNER      connections to N's port OUTER reach INNER
//   reset N                the next connection on which N sends data is reset, as by a firewall
//   reset_all N            so are all that N has now; both only for IPv4 and unmapped ports
//   tap FILE               every packet is also written there
#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <fstream>
#include <iostream>
#include <map>
#include <random>
#include <sstream>
#include <system_error>
#include <utility>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr size_t kIp = 10;  // A virtio header comes first; it has the segment size at 4.
constexpr size_t kMaxPacketBytes = kIp + 65536;
constexpr size_t kLeastDataBytes = 1400;

using Endpoint = std::pair<int, size_t>;  // A host and a port.
using Flow = std::pair<Endpoint, Endpoint>;

double now() { return Seconds(Clock::now().time_since_epoch()).count(); }

int checked(int result, const char* what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

struct Packet {
  std::vector<uint8_t> bytes = std::vector<uint8_t>(kMaxPacketBytes);
  size_t size = 0;
  int to = 0;
  bool arrived = false;  // It has passed the receiver's link too.

  [[nodiscard]] bool v4() const { return bytes[kIp] >> 4U == 4; }
  [[nodiscard]] int source() const { return bytes[kIp + (v4() ? 15 : 23)]; }
  [[nodiscard]] int destination() const { return bytes[kIp + (v4() ? 19 : 39)]; }
  [[nodiscard]] bool tcp() const { return bytes[kIp + (v4() ? 9 : 6)] == 6; }
  [[nodiscard]] size_t tcp_at() const { return kIp + (v4() ? 20 : 40); }
  [[nodiscard]] bool opens() const { return (bytes[tcp_at() + 13] & 0x12U) == 0x02; }
  [[nodiscard]] size_t word(size_t at) const { return (bytes[at] * size_t{256}) + bytes[at + 1]; }
  void set_word(size_t at, size_t value) {
    bytes[at] = static_cast<uint8_t>(value / 256);
    bytes[at + 1] = static_cast<uint8_t>(value);
  }
  [[nodiscard]] size_t segments() const {
    const size_t each = bytes[4] + (bytes[5] * size_t{256});
    return each == 0 ? 1 : std::max<size_t>(1, size / each);
  }
  [[nodiscard]] bool resets() const { return (bytes[tcp_at() + 13] & 0x04U) != 0; }
  [[nodiscard]] Flow flow() const {
    const Endpoint from{source(), word(tcp_at())};
    const Endpoint onto{destination(), word(tcp_at() + 2)};
    return std::minmax(from, onto);
  }
  void lose_last_segment() { cut_to(size - (size / segments())); }
  void make_reset() {
    std::fill_n(&bytes[1], 5, 0);  // It is one segment.
    set_word(tcp_at() + 12, 0x5004);
    cut_to(tcp_at() + 20);
  }
  // Swaps the addresses, the ports, and the sequence number with the acknowledgement's.
  void turn_round() {
    const std::array<std::pair<size_t, size_t>, 3> fields{
        {{kIp + 12, 4}, {tcp_at(), 2}, {tcp_at() + 4, 4}}};
    for (const auto& [at, length] : fields) {
      std::swap_ranges(&bytes[at], &bytes[at + length], &bytes[at + length]);
    }
    to = destination();
  }
  // The TCP checksum is offloaded, and so is never looked at.
  void cut_to(size_t new_size) {
    size = new_size;
    set_word(kIp + 2, size - kIp);
    set_word(kIp + 10, 0);
    size_t sum = 0;
    for (size_t at = kIp; at < tcp_at(); at += 2) sum += word(at);
    set_word(kIp + 10, 0xffff - (sum % 0xffff));
  }
};

struct Host {
  int device = -1;
  double bits_per_second = 1e10;
  double delay = 0;
  double loss = 0;
  double longest_queue = 0.1;  // Seconds.
  double up_until = 0;
  double down_until = 0;
  bool firewall = false;
  bool reset_due = false;
  std::map<size_t, size_t> inner_ports;
  std::map<int, size_t> longest_to;

  [[nodiscard]] double seconds_for(const Packet& packet) const {
    return 8 * static_cast<double>(packet.size - kIp) / bits_per_second;
  }
};

int open_device(const std::string& name_space) {
  checked(setns(checked(open(name_space.c_str(), O_RDONLY), "namespace"), CLONE_NEWNET), "setns");
  // Slow flows would send packets of two segments, too many for this loop; now 32 KB at 100 ms.
  std::ofstream("/proc/sys/net/ipv4/tcp_tso_rtt_log") << 16;
  const int device = checked(open("/dev/net/tun", O_RDWR | O_NONBLOCK), "/dev/net/tun");
  ifreq request{};
  std::ranges::copy(std::string_view("eth0"), std::begin(request.ifr_name));
  request.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR;
  checked(ioctl(device, TUNSETIFF, &request), "TUNSETIFF");
  checked(ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO6), "TUNSETOFFLOAD");
  return device;
}

class Internet {
 public:
  void run() {
    while (true) {
      std::vector<pollfd> watched{{STDIN_FILENO, POLLIN, 0}};
      for (const auto& [number, host] : hosts_) watched.push_back({host.device, POLLIN, 0});
      const double wait =
          flying_.empty() ? 0.5 : std::clamp(flying_.begin()->first - now(), 0., .5);
      const timespec timeout{0, static_cast<int64_t>(wait * 1e9)};
      ppoll(watched.data(), watched.size(), &timeout, nullptr);
      auto event = watched.begin();
      for (auto& [number, host] : hosts_) {
        if ((++event)->revents != 0) take_from(host);
      }
      advance();
      if (watched[0].revents == 0) continue;
      std::string line;
      if (!std::getline(std::cin, line)) return;
      obey(std::istringstream(line));
      std::cout << "ok\n" << std::flush;
    }
  }

 private:
  void obey(std::istringstream words) {
    std::string verb;
    std::string path;
    words >> verb;
    if (verb == "tap" && words >> path) return tap_.open(path, std::ios::binary);
    int number = 0;
    words >> number;
    Host& host = hosts_[number];
    if (verb == "host" && words >> path) host.device = open_device(path);
    if (verb == "link" && words >> host.bits_per_second >> host.delay >> host.loss)
      host.delay /= 1e6;
    if (verb == "queue") words >> host.longest_queue;
    if (verb == "narrow" && words >> number) words >> host.longest_to[number];
    if (verb == "firewall") host.firewall = true;
    if (verb == "reset") host.reset_due = true;
    if (verb == "reset_all") {
      for (auto& [flow, broken] : flows_) {
        broken = broken || flow.first.first == number || flow.second.first == number;
      }
    }
    if (verb == "map" && words >> number) words >> host.inner_ports[number];
    if (!words) throw std::invalid_argument("a bad command: " + words.str());
  }

  static bool translate(Packet& packet, const Host& from, const Host& to) {
    if (!packet.tcp()) return true;
    for (const auto& [outer, inner] : from.inner_ports) {
      if (packet.word(packet.tcp_at()) == inner) packet.set_word(packet.tcp_at(), outer);
    }
    const auto mapped = to.inner_ports.find(packet.word(packet.tcp_at() + 2));
    if (mapped == to.inner_ports.end()) return !(to.firewall && packet.opens());
    packet.set_word(packet.tcp_at() + 2, mapped->second);
    return true;
  }

  bool passes(Packet& packet, const Host& from) {
    const auto longest = from.longest_to.find(packet.to);
    if (!hosts_.contains(packet.to) || !translate(packet, from, hosts_[packet.to]) ||
        (longest != from.longest_to.end() && packet.size - kIp > longest->second) ||
        from.up_until - now() > from.longest_queue) {
      return false;
    }
    const double chance = std::min(1.0, from.loss * static_cast<double>(packet.segments()));
    if (!std::bernoulli_distribution(chance)(dice_)) return true;
    if (packet.segments() == 1 || !packet.v4()) return false;
    packet.lose_last_segment();
    return true;
  }

  // Each packet of a broken connection becomes a reset, and its sender is answered with another.
  void reset_if_broken(Packet& packet, Host& from) {
    if (!packet.v4() || !packet.tcp() || packet.resets()) return;
    bool& broken = flows_[packet.flow()];
    if (packet.opens()) broken = false;
    if (packet.size > kLeastDataBytes && !broken) broken = std::exchange(from.reset_due, false);
    if (!broken) return;
    packet.make_reset();
    Packet answer = packet;
    answer.turn_round();
    flying_.emplace(now() + from.delay, std::move(answer));
  }

  void take_from(Host& from) {
    for (int batch = 0; batch < 64; ++batch) {
      if (spare_.empty()) spare_.emplace_back();
      Packet& packet = spare_.back();
      const ssize_t size = read(from.device, packet.bytes.data(), packet.bytes.size());
      if (size <= 0) return;
      packet.size = static_cast<size_t>(size);
      packet.to = packet.destination();
      packet.arrived = false;
      if (tap_.is_open()) tap_.write(reinterpret_cast<char*>(packet.bytes.data()), size).flush();
      reset_if_broken(packet, from);
      if (!passes(packet, from)) continue;
      from.up_until = std::max(from.up_until, now()) + from.seconds_for(packet);
      flying_.emplace(from.up_until + from.delay, std::move(packet));
      spare_.pop_back();
    }
  }

  void advance() {
    for (const double time = now(); !flying_.empty() && flying_.begin()->first <= time;) {
      auto entry = flying_.extract(flying_.begin());
      Packet& packet = entry.mapped();
      Host& to = hosts_[packet.to];
      if (packet.arrived) {
        std::ignore = write(to.device, packet.bytes.data(), packet.size);
      } else if (to.down_until - entry.key() <= to.longest_queue) {
        to.down_until = std::max(to.down_until, entry.key()) + to.seconds_for(packet);
        entry.key() = to.down_until;
        packet.arrived = true;
        flying_.insert(std::move(entry));
        continue;
      }
      spare_.push_back(std::move(packet));
    }
  }

  std::map<int, Host> hosts_;
  std::map<Flow, bool> flows_;  // Whether each is broken.
  std::multimap<double, Packet> flying_;
  std::vector<Packet> spare_;
  std::mt19937 dice_{std::random_device()()};
  std::ofstream tap_;
};

}  // namespace

int main() try {
  Internet().run();
  return 0;
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
