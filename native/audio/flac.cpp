#include "audio/flac.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace shardfeed {
namespace {

constexpr int kMostOrder = 32;
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION  // so that mutations reach past a frame's checksum
constexpr bool kIsFuzzed = true;
#else
constexpr bool kIsFuzzed = false;
#endif

// Past the file's end it reads ones, so every loop ends. `overran` tells afterwards.
class BitReader {
 public:
  static constexpr int kPeeked = 57;  // the leading bits of peek() that are surely the file's

  explicit BitReader(std::string_view bytes) : bytes_(bytes) {}

  uint64_t peek() const {
    uint64_t word = ~uint64_t{0};
    if (byte() + 8 <= bytes_.size()) {
      std::memcpy(&word, bytes_.data() + byte(), 8);
    } else if (byte() < bytes_.size()) {
      std::memcpy(&word, bytes_.data() + byte(), bytes_.size() - byte());
    }
    return __builtin_bswap64(word) << at_ % 8;
  }
  void skip(uint64_t bits) { at_ += bits; }
  void align() { at_ += -at_ % 8; }
  uint64_t byte() const { return at_ / 8; }
  bool overran() const { return at_ > 8 * bytes_.size(); }

  // Of 0 to 32 bits.
  uint32_t number(int bits) {
    const uint32_t value = peek() >> 1 >> (63 - bits);
    return skip(bits), value;
  }
  int32_t signed_number(int bits) {
    return bits ? int32_t(number(bits) << (32 - bits)) >> (32 - bits) : 0;
  }

  // The zeros before the next one.
  uint32_t unary() {
    uint32_t zeros = 0;
    for (; peek() >> 32 == 0; skip(32)) zeros += 32;
    const int more = __builtin_clzll(peek());
    return skip(more + 1), zeros + more;
  }

 private:
  std::string_view bytes_;
  uint64_t at_ = 0;
};

// Entry [n][b] is the CRC-16 of the byte b and n zero bytes.
constexpr auto kCrc = [] {
  std::array<std::array<uint16_t, 256>, 8> table{};
  for (int byte = 0; byte < 256; ++byte) {
    uint16_t crc = byte << 8;
    for (int bit = 0; bit < 64; ++bit) {
      crc = crc << 1 ^ (crc >> 15) * 0x8005;
      table[bit / 8][byte] = crc;
    }
  }
  return table;
}();

uint16_t crc16(std::string_view bytes) {
  const uint8_t *at = reinterpret_cast<const uint8_t*>(bytes.data()), *end = at + bytes.size();
  uint16_t crc = 0;
  for (; end - at >= 8; at += 8) {
    crc = kCrc[7][at[0] ^ crc >> 8] ^ kCrc[6][at[1] ^ (crc & 0xff)];
    for (int i = 2; i < 8; ++i) crc ^= kCrc[7 - i][at[i]];
  }
  for (; at < end; ++at) crc = crc << 8 ^ kCrc[0][*at ^ crc >> 8];
  return crc;
}

int32_t unfolded(uint32_t value) { return value >> 1 ^ -(value & 1); }

// The reader goes by value, so that it stays in registers.
BitReader read_rice(BitReader in, int low_bits, int32_t* out, const int32_t* end) {
  constexpr int kGroup = 3;  // codes that one peek nearly always holds
  while (out < end) {
    uint64_t word = in.peek();
    int used = 0, done = 0;
    for (const int most = std::min<int64_t>(kGroup, end - out); done < most; ++done) {
      const int zeros = __builtin_clzll(word | 1), size = zeros + 1 + low_bits;
      if (used + size > BitReader::kPeeked) break;
      *out++ = unfolded((word >> (64 - size)) + (uint64_t(zeros - 1) << low_bits));
      word <<= size, used += size;
    }
    in.skip(used);
    if (done == 0) {
      const uint32_t high = in.unary();
      *out++ = unfolded(high << low_bits | in.number(low_bits));
    }
  }
  return in;
}

bool read_residual(BitReader& in, int order, int64_t count, int32_t* values) {
  const int method = in.number(2), parameter_bits = 4 + method, partition_order = in.number(4);
  const int64_t size = count >> partition_order;
  if (method > 1 || size << partition_order != count || size < order) return false;
  for (int64_t first = order, end = size; end <= count; first = end, end += size) {
    if (const int low_bits = in.number(parameter_bits); low_bits + 1 < 1 << parameter_bits) {
      in = read_rice(in, low_bits, values + first, values + end);
    } else {
      const int bits = in.number(5);
      for (int64_t i = first; i < end; ++i) values[i] = in.signed_number(bits);
    }
  }
  return true;
}

// Adds each value's prediction from those before it. The last of those is kept in a register and
// weighed last, because all else waits for it.
template <int kOrder>
void predict(const int32_t* weights, int shift, int64_t count, int32_t* __restrict values) {
  if constexpr (kOrder > 0) {
    int64_t last = values[kOrder - 1];
    for (int64_t i = kOrder; i < count; ++i) {
      int64_t sum = 0;
#pragma GCC unroll 12
      for (int j = kOrder - 1; j > 0; --j) sum += int64_t(weights[j]) * values[i - 1 - j];
      last = values[i] = int32_t(values[i] + ((sum + weights[0] * last) >> shift));
    }
  }
}

template <int... kOrders>
constexpr auto predictors(std::integer_sequence<int, kOrders...>) {
  return std::array{&predict<kOrders>...};
}

bool read_subframe(BitReader& in, int bits, int64_t count, int32_t* values) {
  constexpr int kConstant = 0, kVerbatim = 1, kFixed = 8, kLinear = 32;
  constexpr int32_t kFixedWeights[][4] = {{}, {1}, {2, -1}, {3, -3, 1}, {4, -6, 4, -1}};
  constexpr auto kPredictors = predictors(std::make_integer_sequence<int, kMostOrder + 1>());
  const int type = in.number(7);
  const uint32_t wasted = in.number(1) ? in.unary() + 1 : 0;
  if (wasted >= uint32_t(bits)) return false;
  bits -= wasted;
  if (type == kConstant) {
    std::fill_n(values, count, in.signed_number(bits));
  } else if (type == kVerbatim) {
    for (int64_t i = 0; i < count; ++i) values[i] = in.signed_number(bits);
  } else {
    const bool is_fixed = type < kLinear;
    const int order = is_fixed ? type - kFixed : type - kLinear + 1;
    if (order < 0 || order > (is_fixed ? 4 : kMostOrder) || order > count) return false;
    for (int i = 0; i < order; ++i) values[i] = in.signed_number(bits);
    int32_t weights[kMostOrder];
    int shift = 0;
    if (is_fixed) {
      std::copy_n(kFixedWeights[order], order, weights);
    } else {
      const int precision = in.number(4) + 1;
      shift = in.signed_number(5);
      if (precision == 16 || shift < 0) return false;
      for (int i = 0; i < order; ++i) weights[i] = in.signed_number(precision);
    }
    if (!read_residual(in, order, count, values)) return false;
    kPredictors[order](weights, shift, count, values);
  }
  uint32_t outside = 0;
  for (int64_t i = 0; i < count; ++i) {
    outside |= values[i] + (1u << (bits - 1));
    values[i] = uint32_t(values[i]) << wasted;
  }
  return outside >> bits == 0;
}

struct FlacFrame {
  enum { kLeftAndSide = 8, kSideAndRight, kMidAndSide };

  int64_t count;  // of samples in each channel; 0 if the header is not the one expected
  int coding;     // one of the above, or else the number of channels less one
};

FlacFrame read_header(BitReader& in, int bits, int64_t channels, int64_t frame, int64_t sample) {
  constexpr int kBits[] = {0, 8, 12, -1, 16, 20, 24, 32};
  const int sync = in.number(15), counts_samples = in.number(1);
  const int size = in.number(4), rate = in.number(4), coding = in.number(4);
  const int own_bits = kBits[in.number(3)], reserved = in.number(1);
  const int ones = __builtin_clzll(~in.peek() | 1);  // the number is coded as in UTF-8
  if (sync != 0x7ffc || size == 0 || rate == 15 || reserved || ones == 1 || ones > 7) return {};
  int64_t number = in.number(8) & 0x7f >> ones;
  for (int i = 1; i < ones; ++i) number = number << 6 | (in.number(8) & 0x3f);
  const int64_t count = size == 1   ? 192
                        : size <= 5 ? 144 << size
                        : size <= 7 ? in.number(8 * (size - 5)) + 1
                                    : 1 << size;
  in.skip((rate == 12 ? 8 : rate > 12 ? 16 : 0) + 8);  // the frame's checksum covers the header's
  const bool fits = coding <= FlacFrame::kMidAndSide && (own_bits == 0 || own_bits == bits) &&
                    channels == (coding < FlacFrame::kLeftAndSide ? coding + 1 : 2);
  return {fits && number == (counts_samples ? sample : frame) ? count : 0, coding};
}

void to_left_and_right(const FlacFrame& frame, int32_t* first, int32_t* second) {
  for (int64_t i = 0; i < frame.count; ++i) {
    const int32_t a = first[i], b = second[i];
    if (frame.coding == FlacFrame::kLeftAndSide) second[i] = a - b;
    if (frame.coding == FlacFrame::kSideAndRight) first[i] = a + b;
    if (frame.coding == FlacFrame::kMidAndSide)
      first[i] = a + ((b + 1) >> 1), second[i] = a - (b >> 1);
  }
}

}  // namespace

bool decode_flac(std::string_view file, int64_t channels, int64_t count, std::vector<float>& out) {
  constexpr int kBitsAt = 167;  // in the file, where its first block gives the size of a sample
  if (file.substr(0, 4) != "fLaC") return false;
  BitReader in(file), info(file);
  info.skip(kBitsAt);
  const int bits = info.number(5) + 1;
  if (bits > 24) return false;
  in.skip(32);
  for (bool is_last = false; !is_last;) {
    is_last = in.number(8) >> 7;
    in.skip(8 * in.number(24));
  }

  thread_local std::vector<int32_t> block;
  const float scale = 1.0f / (1 << (bits - 1));
  int64_t done = 0;
  for (int64_t number = 0; done < count; ++number) {
    const uint64_t start = in.byte();
    const FlacFrame frame = read_header(in, bits, channels, number, done);
    if (frame.count == 0) return false;
    block.resize(std::max<size_t>(block.size(), channels * frame.count));
    int32_t* const values = block.data();
    const bool has_side = frame.coding >= FlacFrame::kLeftAndSide;  // which has one more bit
    for (int64_t c = 0; c < channels; ++c) {
      const bool is_side = has_side && c == (frame.coding != FlacFrame::kSideAndRight);
      if (!read_subframe(in, bits + is_side, frame.count, values + c * frame.count)) return false;
    }
    in.align(), in.skip(16);
    if (in.overran() || (crc16(file.substr(start, in.byte() - start)) != 0 && !kIsFuzzed))
      return false;
    if (has_side) to_left_and_right(frame, values, values + frame.count);

    const int64_t kept = std::min(frame.count, count - done);
    out.resize(std::max<size_t>(out.size(), (done + kept) * channels));
    for (int64_t c = 0; c < channels; ++c) {
      float* const to = out.data() + done * channels + c;
      for (int64_t i = 0; i < kept; ++i) to[i * channels] = values[c * frame.count + i] * scale;
    }
    done += kept;
  }
  out.resize(count * channels);
  return true;
}

}  // namespace shardfeed
