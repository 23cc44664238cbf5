#include "bindings.h"

namespace shardfeed {

void bind_audio(nb::module_&) {}

}  // namespace shardfeed
