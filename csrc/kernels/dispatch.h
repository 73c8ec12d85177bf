// Run-time choice of vector width. Every clone computes the same bits, because kernels use
// element-wise IEEE operations only and the build turns contraction (FMA) off.
#pragma once

// Clones are resolved by the loader, before ThreadSanitizer's runtime is ready.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__)
#define ZEROBAND_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define ZEROBAND_VECTORISED
#endif

// A helper takes on its caller's vector width only if it is inlined.
#define ZEROBAND_INLINE inline __attribute__((always_inline))
#define ZEROBAND_INLINE_LAMBDA __attribute__((always_inline))
