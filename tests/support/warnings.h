#ifndef EMBERTIER_TESTS_SUPPORT_WARNINGS_H_
#define EMBERTIER_TESTS_SUPPORT_WARNINGS_H_

#include <mutex>
#include <string>

#include "embertier/log.h"

namespace embertier::test {

// Collects the library's warnings while it lives.
class Warnings {
 public:
  Warnings() {
    SetLogSink([this](LogLevel, std::string_view message) {
      const std::lock_guard lock(mutex_);
      text_.append(message) += '\n';
    });
  }
  ~Warnings() { SetLogSink({}); }
  Warnings(const Warnings&) = delete;
  Warnings& operator=(const Warnings&) = delete;

  bool Has(const std::string& words) const { return text().find(words) != std::string::npos; }
  std::string text() const {
    const std::lock_guard lock(mutex_);
    return text_;
  }

 private:
  mutable std::mutex mutex_;
  std::string text_;
};

}  // namespace embertier::test

#endif  // EMBERTIER_TESTS_SUPPORT_WARNINGS_H_
