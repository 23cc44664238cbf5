// The inner loops over tokens. Each is written once, and compiled for every instruction set.
#pragma once

#include <cstdint>
#include <vector>

namespace shardfeed {

// How a file stores a token: a little-endian integer of 1, 2, 4 or 8 bytes.
struct TokenType {
  int64_t width;
  int64_t is_signed;

  bool valid() const { return width == 1 || width == 2 || width == 4 || width == 8; }
  int64_t count_in(int64_t bytes) const { return bytes >> __builtin_ctzll(width); }
};

// Stored tokens in memory, aligned for their type.
struct Tokens {
  const uint8_t* bytes;
  int64_t count;
  TokenType type;

  Tokens slice(int64_t begin, int64_t end) const {
    return {bytes + begin * type.width, end - begin, type};
  }
  int64_t operator[](int64_t i) const;
};

void widen(Tokens tokens, int64_t* out);

// Widens the first `count` tokens to `inputs`, and all but the first token to `targets`. There must
// be `count` tokens, or one more. Meanwhile it prefetches the start of `upcoming`, if given.
void widen_shifted(Tokens tokens, int64_t count, int64_t* inputs, int64_t* targets,
                   const uint8_t* upcoming);

// Appends `shift` plus the place of each token that equals `id`.
void find_all(Tokens tokens, int64_t id, int64_t shift, std::vector<int64_t>& places);

// The place of the first token that is negative or at least `limit`, or -1.
int64_t find_outside(Tokens tokens, int64_t limit);

Tokens without_trailing(Tokens tokens, int64_t id);

// Sets values[i] to `value` wherever mask[i] is zero.
void replace_where_zero(Tokens mask, int64_t value, int64_t* values);

// The place of the first token that equals neither its entry of `values` nor `wildcard`, or else
// the number of tokens.
int64_t find_mismatch(Tokens tokens, const int64_t* values, int64_t wildcard);

void fill(int64_t* out, int64_t count, int64_t value);

// Writes 0, 1, 2, ...
void count_up(int64_t* out, int64_t count);

int64_t count_unequal(const int64_t* values, int64_t count, int64_t value);

}  // namespace shardfeed
