#include "tokens/token_loops.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

#include "core/isa.h"

#if defined(SHARDFEED_AVX2)
#include <immintrin.h>
#endif

namespace shardfeed {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tokens are read as they are stored");

#if defined(SHARDFEED_AVX2)
template <class Loop, class... Args>
SHARDFEED_AVX2 __attribute__((flatten)) auto with_avx2(Loop loop, Args... args) {
  return loop(args...);
}
#endif

// Runs a loop that the compiler has vectorised for the active instruction set. The baseline is
// SSE2 on x86 and NEON on Arm. Loops take arguments and capture nothing: a captured count might
// alias the output, which would keep the compiler from vectorising.
template <class Loop, class... Args>
auto vectorised(Loop loop, Args... args) {
#if defined(SHARDFEED_AVX2)
  if (active_isa() == Isa::avx2) return with_avx2(loop, args...);
#endif
  return loop(args...);
}

// Asks for the cache line that will be written soon after `out`. A batch outgrows a core's cache,
// and the processor by itself fetches too few lines ahead of its stores.
void prefetch_output(int64_t* out) { __builtin_prefetch(out + 96, 1); }

// Sets each out[i] to value(i).
template <class Value>
void generate(int64_t* __restrict out, int64_t count, Value value) {
  constexpr int64_t kBlock = 32, kLine = 8;
  int64_t i = 0;
  // A vector that straddles two cache lines takes two stores.
  for (; i < count && reinterpret_cast<uintptr_t>(out + i) % 32; ++i) out[i] = value(i);
  for (; i + kBlock <= count; i += kBlock) {
    for (int64_t j = 0; j < kBlock; j += kLine) prefetch_output(out + i + j);
    for (int64_t j = 0; j < kBlock; ++j) out[i + j] = value(i + j);
  }
  for (; i < count; ++i) out[i] = value(i);
}

// Calls `use` with a pointer of the tokens' own type.
template <class Use>
auto typed(Tokens tokens, Use use) {
  const auto as = [&](auto zero) {
    return use(reinterpret_cast<const decltype(zero)*>(tokens.bytes));
  };
  switch (tokens.type.width) {
    case 1:
      return tokens.type.is_signed ? as(int8_t{}) : as(uint8_t{});
    case 2:
      return tokens.type.is_signed ? as(int16_t{}) : as(uint16_t{});
    case 4:
      return tokens.type.is_signed ? as(int32_t{}) : as(uint32_t{});
    default:
      return as(int64_t{});
  }
}

template <class Pointer>
using Stored = std::remove_const_t<std::remove_pointer_t<Pointer>>;

#if defined(SHARDFEED_AVX2)
// One instruction. Compilers widen in two or three steps, at two thirds of the speed.
template <class T>
SHARDFEED_AVX2 void widen_four(const T* in, int64_t* out) {
  constexpr bool kSigned = std::is_signed_v<T>;
  __m256i wide;
  if constexpr (sizeof(T) == 8) {
    std::memcpy(&wide, in, sizeof wide);
  } else {
    __m128i four{};
    std::memcpy(&four, in, 4 * sizeof(T));
    if (sizeof(T) == 1) wide = kSigned ? _mm256_cvtepi8_epi64(four) : _mm256_cvtepu8_epi64(four);
    if (sizeof(T) == 2) wide = kSigned ? _mm256_cvtepi16_epi64(four) : _mm256_cvtepu16_epi64(four);
    if (sizeof(T) == 4) wide = kSigned ? _mm256_cvtepi32_epi64(four) : _mm256_cvtepu32_epi64(four);
  }
  std::memcpy(out, &wide, sizeof wide);
}

// Does widen_shifted's work for as many eights as `count` holds, and returns how many that are.
// Prefetching in step with the work hides the next piece's cache misses; a burst would stall.
template <class T>
SHARDFEED_AVX2 int64_t widen_eights(const T* in, int64_t count, int64_t* inputs, int64_t* targets,
                                    const uint8_t* upcoming) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    __builtin_prefetch(upcoming + i * sizeof(T), 0, 2);
    prefetch_output(inputs + i);
    prefetch_output(targets + i);
    widen_four(in + i, inputs + i);
    widen_four(in + i + 4, inputs + i + 4);
    widen_four(in + i + 1, targets + i);
    widen_four(in + i + 5, targets + i + 4);
  }
  return i;
}

// Does find_all's work for as many blocks of 64 bytes as `count` holds, and returns their tokens.
template <class T>
SHARDFEED_AVX2 int64_t find_in_blocks(const T* in, int64_t count, T id, int64_t shift,
                                      std::vector<int64_t>& places) {
  typedef T Vector __attribute__((vector_size(32)));
  constexpr int64_t kHalf = sizeof(Vector) / sizeof(T);
  constexpr uint64_t kFirstBytes = ~uint64_t{0} / ((1 << sizeof(T)) - 1);  // a bit for each token
  int64_t i = 0;
  for (; i + 2 * kHalf <= count; i += 2 * kHalf) {
    uint64_t hits = 0;
    for (int half = 0; half < 2; ++half) {
      Vector tokens;
      std::memcpy(&tokens, in + i + half * kHalf, sizeof tokens);
      hits |= uint64_t{uint32_t(_mm256_movemask_epi8(__m256i(tokens == id)))} << 32 * half;
    }
    if (__builtin_expect(hits != 0, 0))
      for (hits &= kFirstBytes; hits; hits &= hits - 1)
        places.push_back(shift + i + __builtin_ctzll(hits) / sizeof(T));
  }
  return i;
}
#endif

// The place of the first token from `at` on that equals `id`, or `count`.
template <class T>
int64_t find_next(const T* tokens, int64_t at, int64_t count, T id) {
  // A loop that may stop anywhere is not vectorised, so whole blocks are ruled out first.
  for (constexpr int64_t kBlock = 64; at + kBlock <= count; at += kBlock) {
    T hits = 0;
    for (int64_t j = 0; j < kBlock; ++j) hits |= tokens[at + j] == id ? T(-1) : T(0);
    if (hits) break;
  }
  return std::find(tokens + at, tokens + count, id) - tokens;
}

}  // namespace

int64_t Tokens::operator[](int64_t i) const {
  return typed(*this, [i](auto* tokens) -> int64_t { return tokens[i]; });
}

void widen(Tokens tokens, int64_t* out) {
  constexpr auto loop = [](auto* __restrict in, int64_t count, int64_t* __restrict to) {
    generate(to, count, [in](int64_t i) -> int64_t { return in[i]; });
  };
  typed(tokens, [&](auto* in) { vectorised(loop, in, tokens.count, out); });
}

void widen_shifted(Tokens tokens, int64_t count, int64_t* inputs, int64_t* targets,
                   [[maybe_unused]] const uint8_t* upcoming) {
  int64_t done = 0;
#if defined(SHARDFEED_AVX2)
  const auto widen_until = [&](int64_t end, const uint8_t* ahead) {
    done += typed(tokens, [&](auto* in) {
      return widen_eights(in + done, end - done, inputs + done, targets + done, ahead);
    });
  };
  if (active_isa() == Isa::avx2) {
    constexpr int64_t kAhead = 2048;  // tokens. A longer piece first prefetches its own
    const int64_t last = tokens.count - 1;
    if (last > kAhead) widen_until(last - kAhead, tokens.bytes + kAhead * tokens.type.width);
    widen_until(last, upcoming ? upcoming : tokens.bytes);
  }
#endif
  widen(tokens.slice(done, count), inputs + done);
  widen(tokens.slice(done + 1, tokens.count), targets + done);
}

void find_all(Tokens tokens, int64_t id, int64_t shift, std::vector<int64_t>& places) {
  typed(tokens, [&](auto* in) {
    const auto narrow = static_cast<Stored<decltype(in)>>(id);
    if (narrow != id) return;
    int64_t i = 0;
#if defined(SHARDFEED_AVX2)
    if (active_isa() == Isa::avx2) i = find_in_blocks(in, tokens.count, narrow, shift, places);
#endif
    for (; (i = find_next(in, i, tokens.count, narrow)) < tokens.count; ++i)
      places.push_back(shift + i);
  });
}

int64_t find_outside(Tokens tokens, int64_t limit) {
  return typed(tokens, [&](auto* in) -> int64_t {
    using T = Stored<decltype(in)>;
    using Unsigned = std::make_unsigned_t<T>;  // which turns negative ids into the largest
    constexpr auto largest = [](const T* values, int64_t count) {
      Unsigned most = 0;
      for (int64_t i = 0; i < count; ++i) most = std::max(most, static_cast<Unsigned>(values[i]));
      return most;
    };
    const uint64_t last = std::min<int64_t>(limit - 1, std::numeric_limits<T>::max());
    if (vectorised(largest, in, tokens.count) <= last) return -1;
    const auto outside = [last](T id) { return static_cast<Unsigned>(id) > last; };
    const T* const found = std::find_if(in, in + tokens.count, outside);
    return found == in + tokens.count ? -1 : found - in;  // a mapped file may change meanwhile
  });
}

Tokens without_trailing(Tokens tokens, int64_t id) {
  typed(tokens, [&](auto* in) {
    while (tokens.count > 0 && in[tokens.count - 1] == id) --tokens.count;
  });
  return tokens;
}

void replace_where_zero(Tokens mask, int64_t value, int64_t* values) {
  // A mask is long stretches of one kind, so most blocks are left alone or replaced whole.
  constexpr auto loop = [](auto* __restrict in, int64_t n, int64_t other, int64_t* __restrict to) {
    constexpr int64_t kBlock = 32;
    const auto one_by_one = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        const int64_t replaced = in[i] == 0 ? -1 : 0;  // all bits; a branch is not vectorised
        to[i] = (to[i] & ~replaced) | (other & replaced);
      }
    };
    int64_t i = 0;
    for (; i + kBlock <= n; i += kBlock) {
      uint8_t zeros = 0;
      for (int64_t j = 0; j < kBlock; ++j) zeros += in[i + j] == 0;
      if (zeros == kBlock)
        std::fill_n(to + i, kBlock, other);
      else if (zeros)
        one_by_one(i, i + kBlock);
    }
    one_by_one(i, n);
  };
  typed(mask, [&](auto* in) { vectorised(loop, in, mask.count, value, values); });
}

int64_t find_mismatch(Tokens tokens, const int64_t* values, int64_t wildcard) {
  constexpr auto count_wrong = [](auto* in, const int64_t* expected, int64_t n, int64_t any) {
    int64_t wrong = 0;
    for (int64_t i = 0; i < n; ++i) wrong += (in[i] != expected[i]) & (in[i] != any);
    return wrong;
  };
  return typed(tokens, [&](auto* in) {
    if (vectorised(count_wrong, in, values, tokens.count, wildcard) == 0) return tokens.count;
    int64_t i = 0;
    while (i < tokens.count && (in[i] == values[i] || in[i] == wildcard)) ++i;
    return i;
  });
}

void fill(int64_t* out, int64_t count, int64_t value) {
  constexpr auto loop = [](int64_t* to, int64_t n, int64_t same) {
    generate(to, n, [same](int64_t) { return same; });
  };
  vectorised(loop, out, count, value);
}

void count_up(int64_t* out, int64_t count) {
  constexpr auto loop = [](int64_t* to, int64_t n) {
    generate(to, n, [](int64_t i) { return i; });
  };
  vectorised(loop, out, count);
}

int64_t count_unequal(const int64_t* values, int64_t count, int64_t value) {
  constexpr auto loop = [](const int64_t* in, int64_t n, int64_t other) {
    int64_t found = 0;
    for (int64_t i = 0; i < n; ++i) found += in[i] != other;
    return found;
  };
  return vectorised(loop, values, count, value);
}

}  // namespace shardfeed
