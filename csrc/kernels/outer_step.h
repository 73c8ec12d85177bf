// The arithmetic at the two ends of a round. Weights are float32, bfloat16 or float16.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/floats.h"

namespace zeroband {

struct OuterRates {
  float lr = 0;
  float momentum = 0;
};

// out = scale * (anchor - weights), or scale * weights with no anchor.
// Returns the sum of squares before scaling.
double pseudo_gradient(const float* anchor, const void* weights, DType dtype, float scale,
                       std::span<float> out);

// Nesterov SGD on the anchor, which is also written to `weights` unless that is null.
void outer_step(void* weights, DType dtype, float* anchor, float* momentum,
                std::span<const float> update, OuterRates rates);

double sum_of_squares(std::span<const float> values);

void widen(const void* in, DType dtype, std::span<float> out);
void narrow(std::span<const float> in, DType dtype, void* out);

}  // namespace zeroband
