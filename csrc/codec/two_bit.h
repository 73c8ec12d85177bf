// A codec of two bits for each value, in blocks of 256. A block has two bfloat16 magnitudes: the
// means of those below and above its root mean square. Each value has a sign, and picks one.
//
// So the error is always smaller than the block, even beside one huge value, and error feedback
// cannot grow without bound. A non-finite value makes its whole block non-finite.
#pragma once

#include "codec/codec.h"

namespace zeroband {

const Codec& int2_codec();

}  // namespace zeroband
