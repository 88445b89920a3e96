#pragma once

#include <algorithm>

namespace ebbtide::runtime {

/// Keeps planning in proportion to the time that it saves. Even beside training it takes a core.
class PlanningRation {
 public:
  /// A search is a guess if its step has been seen only once, and so may never come again.
  [[nodiscard]] bool allows_search(bool is_guess) const {
    return credit_seconds_ > 0 && (!is_guess || open_guesses_ < kMostOpenGuesses);
  }
  void note_guess() { ++open_guesses_; }
  /// A step has come for the second time, so guessing would have been right.
  void note_recurrence() { open_guesses_ = std::max(open_guesses_ - 1, 0); }

  void note_search(double seconds) { credit_seconds_ -= seconds; }
  void note_step(double seconds, bool was_planned) {
    const double earned_seconds = seconds * (was_planned ? kSavedShare : kIdleShare);
    credit_seconds_ = std::min(credit_seconds_ + earned_seconds, kMostCreditSeconds);
  }

 private:
  static constexpr int kMostOpenGuesses = 2;
  /// A planned step saves at least about this share of its time over the online policy.
  static constexpr double kSavedShare = 0.15;
  /// Other steps earn a little, so that one long search does not end planning for good.
  static constexpr double kIdleShare = 0.02;
  static constexpr double kMostCreditSeconds = 5;

  double credit_seconds_ = kMostCreditSeconds;
  int open_guesses_ = 0;
};

}  // namespace ebbtide::runtime
