#include "state/sharers.h"

#include <unistd.h>

#include <algorithm>
#include <thread>

namespace zeroband {
namespace {

using namespace std::chrono_literals;

constexpr size_t kMarks = static_cast<size_t>(Sharers::Mark::changes) + 1;
// The meeting's word counts finished meetings above this bit, and those who wait below it.
constexpr uint64_t kMeeting = uint64_t{1} << 32;

std::atomic_ref<uint64_t> word_in(const Buffer& memory, size_t index) {
  return std::atomic_ref(reinterpret_cast<uint64_t*>(memory.data())[index]);
}

// Sleeps for a tenth of the time that has passed, so that short waits stay short.
template <class Condition>
bool poll_until(Time patience, Condition condition) {
  const auto began = std::chrono::steady_clock::now();
  while (!condition()) {
    const auto waited = std::chrono::steady_clock::now() - began;
    if (waited >= patience) return false;
    std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(waited / 10, 20us, 2ms));
  }
  return true;
}

}  // namespace

Sharers::Sharers(std::shared_ptr<const MemoryFile> file, std::vector<uint32_t> firsts,
                 uint32_t rank)
    : file_(std::move(file)), firsts_(std::move(firsts)), process_(getpid()) {
  for (uint32_t each = 0; each < firsts_.size(); ++each) {
    std::vector<uint32_t>& ranks = ranks_by_first_[firsts_[each]];
    if (each == rank) position_ = ranks.size();
    ranks.push_back(each);
  }
  if (!firsts_.empty()) size_ = ranks_by_first_.at(firsts_.at(rank)).size();
  words_ = file_->map(0, MemoryFile::whole_pages((1 + (size_ * kMarks)) * sizeof(uint64_t)));
  allocated_ = words_.size();
  if (size_ > 1) file_->claim(static_cast<uint32_t>(position_));
}

std::shared_ptr<Sharers> Sharers::alone(uint32_t rank) {
  return std::make_shared<Sharers>(std::make_shared<MemoryFile>(), std::vector<uint32_t>(), rank);
}

bool Sharers::keeps(uint32_t rank, uint32_t chunk, uint32_t holder) const {
  if (firsts_.empty()) return true;
  if (firsts_[holder] == firsts_[rank]) return rank == holder;
  const std::vector<uint32_t>& ranks = ranks_by_first_.at(firsts_[rank]);
  return rank == ranks[chunk % ranks.size()];
}

Buffer Sharers::allocate(size_t size) {
  // The first bytes count the sharers that have let go.
  constexpr size_t kHeader = 64;
  const size_t length = MemoryFile::whole_pages(kHeader + size);
  const size_t offset = allocated_.fetch_add(length);
  const Buffer whole = file_->map(offset, length);
  const std::shared_ptr<void> lease(whole.data(),
                                    [self = shared_from_this(), whole, offset](void*) {
                                      if (getpid() != self->process_) return;
                                      self->note_change();
                                      if (++word_in(whole, 0) == self->size_)
                                        self->file_->free(offset, whole.size());
                                    });
  return {lease, whole.data() + kHeader, size};
}

std::atomic_ref<uint64_t> Sharers::word(size_t index) const { return word_in(words_, index); }

std::atomic_ref<uint64_t> Sharers::word_of(Mark mark, size_t position) const {
  return word(1 + (position * kMarks) + static_cast<size_t>(mark));
}

bool Sharers::meet(Time patience) {
  note_change();
  const std::atomic_ref meeting = word(0);
  uint64_t seen = meeting;
  const uint64_t begun = seen - (seen % kMeeting);
  const uint64_t over = begun + kMeeting;
  while (!meeting.compare_exchange_weak(seen, seen + 1 == begun + size_ ? over : seen + 1)) {
  }
  poll_until(patience, [&] { return meeting >= over; });
  // It leaves again, unless the last one has come just now.
  seen = meeting;
  while (seen < over && !meeting.compare_exchange_weak(seen, seen - 1)) {
  }
  return seen >= over;
}

void Sharers::show(Mark mark, uint64_t value) {
  if (mark == Mark::arrangement) note_change();
  word_of(mark, position_) = value;
}

std::vector<uint64_t> Sharers::shown(Mark mark) const {
  std::vector<uint64_t> values(size_);
  for (size_t each = 0; each < size_; ++each) values[each] = word_of(mark, each);
  return values;
}

bool Sharers::wait_until(Mark mark, uint64_t value, Time patience) const {
  size_t next = 0;
  poll_until(patience, [&] {
    for (; next < size_; ++next) {
      // In this order: it may show the value and exit in between.
      const bool alive =
          next == position_ || file_->is_claimed_by_another_process(static_cast<uint32_t>(next));
      if (word_of(mark, next) != value) return !alive;
    }
    return true;
  });
  return next == size_;
}

std::optional<uint64_t> Sharers::add_up(Id key, uint64_t term) {
  show(Mark::term, term);
  show(Mark::term_key, key);
  uint64_t sum = 0;
  for (size_t each = 0; each < size_; ++each) {
    if (word_of(Mark::term_key, each) != key) return std::nullopt;
    sum += word_of(Mark::term, each);
  }
  return sum;
}

void Sharers::note_change() {
  ++word_of(Mark::changes, position_);
  ++changes_;
}

bool Sharers::is_as_at_fork() const { return word_of(Mark::changes, position_) == changes_; }

}  // namespace zeroband
