#include "torch_ext/support/host_language.h"

namespace ebbtide::torch_ext {

HostLanguage& host_language() {
  static HostLanguage language;
  return language;
}

}  // namespace ebbtide::torch_ext
