// The instruction set is chosen at run time, so that one build runs everywhere.
#pragma once

#include <string>
#include <vector>

#if defined(__x86_64__)
// PREFETCHW needs no check: the first processors with AVX2, which lack it, pass over it.
#define SHARDFEED_AVX2 __attribute__((target("avx2,f16c,prfchw")))
#endif

namespace shardfeed {

enum class Isa { portable, avx2, neon };

// What kernels use now: the machine's best, unless use_isa() chose another.
Isa active_isa();

// The names of those that this machine has, best first.
std::vector<std::string> available_isas();

void use_isa(const std::string& name);

}  // namespace shardfeed
