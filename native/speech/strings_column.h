// Many strings in two arrays, as Arrow keeps them: string i is bytes[ends[i] : ends[i + 1]].
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "core/errors.h"

namespace shardfeed {

struct Strings {
  std::vector<int64_t> ends{0};
  std::vector<uint8_t> bytes;

  void push_back(std::string_view text) {
    const auto* start = reinterpret_cast<const uint8_t*>(text.data());
    bytes.insert(bytes.end(), start, start + text.size());
    ends.push_back(static_cast<int64_t>(bytes.size()));
  }
};

struct StringsView {
  const int64_t* ends;
  int64_t count;
  const uint8_t* bytes;
  int64_t size;

  std::string_view at(int64_t i) const {
    require(i >= 0 && i < count, "no string has that number");
    require(0 <= ends[i] && ends[i] <= ends[i + 1] && ends[i + 1] <= size,
            "a string lies outside the bytes");
    return {reinterpret_cast<const char*>(bytes) + ends[i],
            static_cast<size_t>(ends[i + 1] - ends[i])};
  }
};

// FNV-1a, then SplitMix64's finaliser. Users' splits depend on it, so it never changes.
inline uint64_t stable_hash(std::string_view text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const uint8_t byte : text) hash = (hash ^ byte) * 0x100000001b3;
  hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
  return hash ^ hash >> 31;
}

}  // namespace shardfeed
