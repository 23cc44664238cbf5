// Eight floats at a time, from and to float32 or float16 memory.
//
// Arithmetic on Lanes is the compiler's, so one loop serves every instruction set, which differ
// only in how they convert. Lanes pass by reference: by value, their ABI would differ too.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/isa.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A loop must be compiled inside the caller that names its instruction set.
#define SHARDFEED_INLINED __attribute__((always_inline))

namespace shardfeed {

using Half = uint16_t;
using Lanes = float __attribute__((vector_size(32)));
using LaneBits = int32_t __attribute__((vector_size(32)));
constexpr int64_t kFloats = 8;
// For long arithmetic without AVX2, where compilers keep wider vectors in memory.
using FourLanes = float __attribute__((vector_size(16)));

// Picks lanes of a and b, whose lanes are numbered on from those of a.
template <int... kPicks, class V>
SHARDFEED_INLINED inline void pick(const V& a, const V& b, V& to) {
#if defined(__clang__)
  to = __builtin_shufflevector(a, b, kPicks...);
#else
  to = __builtin_shuffle(a, b, decltype(a < b){kPicks...});
#endif
}

SHARDFEED_INLINED inline void transpose(FourLanes (&rows)[4]) {
  FourLanes pairs[4];
  pick<0, 4, 1, 5>(rows[0], rows[1], pairs[0]), pick<2, 6, 3, 7>(rows[0], rows[1], pairs[1]);
  pick<0, 4, 1, 5>(rows[2], rows[3], pairs[2]), pick<2, 6, 3, 7>(rows[2], rows[3], pairs[3]);
  pick<0, 1, 4, 5>(pairs[0], pairs[2], rows[0]), pick<2, 3, 6, 7>(pairs[0], pairs[2], rows[1]);
  pick<0, 1, 4, 5>(pairs[1], pairs[3], rows[2]), pick<2, 3, 6, 7>(pairs[1], pairs[3], rows[3]);
}

SHARDFEED_INLINED inline void transpose(Lanes (&rows)[kFloats]) {
  Lanes pairs[kFloats], fours[kFloats];
#pragma GCC unroll 4
  for (int i = 0; i < kFloats; i += 2) {
    pick<0, 8, 1, 9, 4, 12, 5, 13>(rows[i], rows[i + 1], pairs[i]);
    pick<2, 10, 3, 11, 6, 14, 7, 15>(rows[i], rows[i + 1], pairs[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kFloats; i += 2) {
    const int from = i / 4 * 4 + i % 4 / 2;
    pick<0, 1, 8, 9, 4, 5, 12, 13>(pairs[from], pairs[from + 2], fours[i]);
    pick<2, 3, 10, 11, 6, 7, 14, 15>(pairs[from], pairs[from + 2], fours[i + 1]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    pick<0, 1, 2, 3, 8, 9, 10, 11>(fours[i], fours[i + 4], rows[i]);
    pick<4, 5, 6, 7, 12, 13, 14, 15>(fours[i], fours[i + 4], rows[i + 4]);
  }
}

struct FloatLanes {
  static void load(const float* from, Lanes& to) { std::memcpy(&to, from, sizeof to); }
  static void store(const Lanes& from, float* to) { std::memcpy(to, &from, sizeof from); }
};

struct PortableLanes : FloatLanes {
  using FloatLanes::load;
  using FloatLanes::store;
  using Halves = Half __attribute__((vector_size(16)));

  // Selections are spelled with shifts and masks: compilers split wide comparisons into scalars.
  static void load(const Half* from, Lanes& to) {
    Halves halves;
    std::memcpy(&halves, from, sizeof halves);
    const LaneBits bits = __builtin_convertvector(halves, LaneBits), size = bits & 0x7fff;
    const LaneBits subnormal = (size - 0x400) >> 31, special = (0x7bff - size) >> 31;
    const LaneBits normal = ((size << 13) + (112 << 23)) | (special & 0x7f800000);
    const LaneBits small = LaneBits(__builtin_convertvector(size, Lanes) * 0x1p-24f);
    to = Lanes((subnormal & small) | (~subnormal & normal) | (-(bits >> 15) & INT32_MIN));
  }

  // Rounds to the nearest, ties to even. The values must be within float16's range.
  static void store(const Lanes& from, Half* to) {
    const LaneBits bits = LaneBits(from), size = bits & INT32_MAX;
    const LaneBits subnormal = (size - (113 << 23)) >> 31;
    const LaneBits normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const LaneBits small = LaneBits(Lanes(size) + 0.5f) - (126 << 23);
    const LaneBits result = (subnormal & small) | (~subnormal & normal) | (bits >> 16 & 0x8000);
    const Halves halves = __builtin_convertvector(result, Halves);
    std::memcpy(to, &halves, sizeof halves);
  }
};

#if defined(__x86_64__)
struct Avx2Lanes {
  SHARDFEED_AVX2 static void load(const float* from, Lanes& to) { to = _mm256_loadu_ps(from); }
  SHARDFEED_AVX2 static void store(const Lanes& from, float* to) { _mm256_storeu_ps(to, from); }
  SHARDFEED_AVX2 static void load(const Half* from, Lanes& to) {
    to = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  }
  SHARDFEED_AVX2 static void store(const Lanes& from, Half* to) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm256_cvtps_ph(from, _MM_FROUND_TO_NEAREST_INT));
  }
};
#elif defined(__aarch64__)
struct NeonLanes : FloatLanes {
  using FloatLanes::load;
  using FloatLanes::store;

  static void load(const Half* from, Lanes& to) {
    const float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(from));
    const float32x4_t both[] = {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
    std::memcpy(&to, both, sizeof to);
  }
  static void store(const Lanes& from, Half* to) {
    float32x4_t both[2];
    std::memcpy(both, &from, sizeof from);
    vst1q_u16(to, vreinterpretq_u16_f16(vcvt_high_f16_f32(vcvt_f16_f32(both[0]), both[1])));
  }
};
#endif

}  // namespace shardfeed
