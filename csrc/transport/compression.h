// One DEFLATE stream for each direction of a connection, flushed after every message.
//
// A report or an outcome repeats most of the one before. Sent plain, those of a small model's
// rounds would take as much of a slow link as the rounds do.
#pragma once

#include <memory>

#include "protocol/frames.h"

namespace boost::beast::zlib {
class deflate_stream;
class inflate_stream;
}  // namespace boost::beast::zlib

namespace zeroband {

class MessageCompression {
 public:
  MessageCompression();
  MessageCompression(const MessageCompression&) = delete;
  MessageCompression& operator=(const MessageCompression&) = delete;
  ~MessageCompression();

  // The peer must read the frames in this order. Large messages stay plain.
  Frame frame_of(const Buffer& text);
  // Throws PeerError if the frame does not hold the length that it states.
  Buffer text_of(const Frame& frame);

 private:
  std::unique_ptr<boost::beast::zlib::deflate_stream> deflater_;
  std::unique_ptr<boost::beast::zlib::inflate_stream> inflater_;
};

}  // namespace zeroband
