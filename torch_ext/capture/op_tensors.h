#pragma once

#include <algorithm>
#include <cstdint>

#include "torch_ext/ops/invocation.h"

namespace ebbtide::torch_ext {

/// The defined tensors among an op's arguments. It borrows them, so it must not outlive the call.
struct OpTensors {
  struct Place {
    std::int16_t argument;
    bool is_written;
    bool is_statistic;
    /// In the argument's list; -1 if that is not a list.
    std::int32_t element;
  };
  using Borrowing = c10::MaybeOwnedTraits<at::Tensor>;

  explicit OpTensors(const Invocation& call) {
    const OpTraits& traits = call.traits;
    const bool has_statistics = updates_statistics(traits, call.arguments);
    std::int16_t argument = 0;
    for (const c10::IValue& value : call.arguments) {
      for_each_tensor(value, [&](const at::Tensor& tensor, int element) {
        if (!tensor.defined()) return;
        const bool is_statistic =
            has_statistics && std::ranges::count(traits.statistics, argument) > 0;
        const bool is_written = is_statistic || std::ranges::count(traits.written, argument) > 0;
        if (element >= 0) listed_.push_back(tensor);
        all.push_back(Borrowing::createBorrow(tensor));
        places.push_back({argument, is_written, is_statistic, element});
        if (is_written) written.push_back(Borrowing::createBorrow(tensor));
      });
      ++argument;
    }
  }
  OpTensors(const OpTensors&) = delete;
  OpTensors& operator=(const OpTensors&) = delete;
  ~OpTensors() {
    std::ranges::for_each(all, Borrowing::destroyBorrow);
    std::ranges::for_each(written, Borrowing::destroyBorrow);
  }

  c10::SmallVector<at::Tensor, 5> all;
  /// Where each of `all` is.
  c10::SmallVector<Place, 5> places;
  c10::SmallVector<at::Tensor, 2> written;

 private:
  /// Some kernels replace the elements of a list that they are given, so these need an owner.
  c10::SmallVector<at::Tensor, 4> listed_;
};

}  // namespace ebbtide::torch_ext
