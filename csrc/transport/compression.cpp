#include "transport/compression.h"

#include <boost/beast/zlib/deflate_stream.hpp>
#include <boost/beast/zlib/inflate_stream.hpp>

namespace zeroband {
namespace {

namespace zlib = boost::beast::zlib;

// Small, because a coordinator has a stream for each island.
constexpr int kWindowBits = 14;
constexpr int kMemoryLevel = 4;
constexpr int kLevel = 4;
// A longer message could not refer to the one before.
constexpr size_t kMostDeflatedBytes = size_t{1} << kWindowBits;

zlib::z_params between(std::string_view in, std::string& out) {
  zlib::z_params buffers;
  buffers.next_in = in.data();
  buffers.avail_in = in.size();
  buffers.next_out = out.data();
  buffers.avail_out = out.size();
  return buffers;
}

}  // namespace

MessageCompression::MessageCompression()
    : deflater_(std::make_unique<zlib::deflate_stream>()),
      inflater_(std::make_unique<zlib::inflate_stream>()) {
  deflater_->reset(kLevel, kWindowBits, kMemoryLevel, zlib::Strategy::normal);
  inflater_->reset(kWindowBits);
}

MessageCompression::~MessageCompression() = default;

Frame MessageCompression::frame_of(const Buffer& text) {
  if (text.empty() || text.size() > kMostDeflatedBytes) return {{FrameType::message}, text};
  constexpr size_t kRoomForFlush = 16;
  std::string bytes(deflater_->upper_bound(text.size()) + kRoomForFlush, 0);
  zlib::z_params buffers = between(text.text(), bytes);
  boost::system::error_code error;
  deflater_->write(buffers, zlib::Flush::sync, error);
  if (error || buffers.avail_out == 0) throw std::logic_error("a message was not deflated whole");
  bytes.resize(buffers.total_out);
  return {FrameHeader::of(FrameType::message, MessageFields{text.size()}), Buffer::copy_of(bytes)};
}

Buffer MessageCompression::text_of(const Frame& frame) {
  const uint64_t length = frame.header.as<MessageFields>().inflated_length;
  if (length == 0) return frame.payload;
  if (length > kMostDeflatedBytes) throw PeerError("a compressed message that is too long");
  std::string text(length + 1, 0);  // The spare byte shows a message that is longer than it says.
  zlib::z_params buffers = between(frame.payload.text(), text);
  boost::system::error_code error;
  inflater_->write(buffers, zlib::Flush::sync, error);
  if (error || buffers.avail_in != 0 || buffers.total_out != length) {
    throw PeerError("a malformed compressed message");
  }
  text.pop_back();
  return Buffer::copy_of(text);
}

}  // namespace zeroband
