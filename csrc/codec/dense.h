// Codecs that send each value on its own: as it is, or rounded to the nearest bfloat16.
#pragma once

#include "codec/codec.h"

namespace zeroband {

const Codec& fp32_codec();
const Codec& bf16_codec();

}  // namespace zeroband
