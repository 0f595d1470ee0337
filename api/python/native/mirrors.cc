#include "api/python/native/mirrors.h"

#include <array>
#include <exception>

#include "absl/strings/str_split.h"
#include "api/python/native/arguments.h"
#include "api/python/native/call.h"
#include "base/mirror.h"

namespace embertier::python {
namespace {

// Calls `handler(event, path)`, which gives a status code, and a message or the names of a listing.
class PythonMirror final : public Mirror {
 public:
  // The caller keeps `handler` alive, so that no thread needs the GIL to let go of this.
  explicit PythonMirror(nb::handle handler) : handler_(handler) {}

  absl::Status Handle(Event event, const std::filesystem::path& path) override {
    static constexpr std::array kEvents = {"read", "made", "moved", "removed", "sync"};
    return Ask(kEvents[static_cast<size_t>(event)], path).status();
  }

  absl::StatusOr<std::vector<std::string>> List(const std::filesystem::path& folder) override {
    const absl::StatusOr<std::string> names = Ask("list", folder);
    if (!names.ok()) return names.status();
    return std::vector<std::string>(absl::StrSplit(*names, '/', absl::SkipEmpty()));
  }

 private:
  absl::StatusOr<std::string> Ask(const char* event, const std::filesystem::path& path) const {
    auto code = absl::StatusCode::kCancelled;
    std::string text;
    WithGil([&] {
      try {
        const nb::object answer = handler_(event, Bytes(path.native()));
        text = Text(nb::cast<nb::bytes>(answer[1]));
        code = static_cast<absl::StatusCode>(nb::cast<int>(answer[0]));
      } catch (const std::exception&) {  // Only a signal's handler can raise past that function.
        text = "interrupted";
      }
    });
    if (code != absl::StatusCode::kOk) return absl::Status(code, text);
    return text;
  }

  nb::handle handler_;
};

}  // namespace

void BindMirrors(nb::module_& module) {
  module.def(
      "set_mirror",
      [](const nb::bytes& folder, nb::handle handler) {
        SetMirror(Text(folder),
                  handler.is_none() ? nullptr : std::make_shared<PythonMirror>(handler));
      },
      nb::arg("folder"), nb::arg("handler").none());
}

}  // namespace embertier::python
