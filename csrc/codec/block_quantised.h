// Codecs that cut the values into blocks of 256. A block is a float32 scale, then one signed level
// of 8 or 4 bits for each value. A non-finite value makes its whole block non-finite.
#pragma once

#include "codec/codec.h"

namespace zeroband {

const Codec& int8_codec();
const Codec& int4_codec();

}  // namespace zeroband
