#pragma once

#include <cfenv>

namespace zeroband {

// While it lives, the thread rounds to nearest and keeps denormals. A script can change both, with
// torch.set_flush_denormal() or by loading a library, and its island would then compute other bits.
class DefaultArithmetic {
 public:
  DefaultArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultArithmetic(const DefaultArithmetic&) = delete;
  DefaultArithmetic& operator=(const DefaultArithmetic&) = delete;
  ~DefaultArithmetic() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

}  // namespace zeroband
