#include "codec/codec.h"

#include <array>
#include <stdexcept>

#include "codec/block_quantised.h"
#include "codec/dense.h"
#include "codec/two_bit.h"

namespace zeroband {

std::span<const Codec* const> codecs() {
  static const std::array all{&fp32_codec(), &bf16_codec(), &int8_codec(), &int4_codec(),
                              &int2_codec()};
  return all;
}

const Codec& codec_of(CodecId id) {
  const auto index = static_cast<size_t>(id);
  if (index >= codecs().size()) throw std::invalid_argument("an unknown codec");
  return *codecs()[index];
}

}  // namespace zeroband
