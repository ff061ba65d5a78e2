// The file is a log of changes, which each process replays into a store of its
// own. The kernel puts appends in one order, so all come to the same contents,
// and a writer learns its change's result by replaying up to that change.
//
// A record is a line of words: its kind, a token that the writer knows it by,
// the key and two values in hexadecimal, and a full stop. It also starts with a
// line break, so what a killed writer has left is a line without the stop.

#include "costep/comm/bootstrap/log_store.h"

#include <fcntl.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <cstring>
#include <random>
#include <sstream>
#include <thread>

#include "costep/base/deadline.h"
#include "costep/base/descriptor.h"
#include "costep/base/hex.h"

namespace costep::detail {
namespace {

class LogStore final : public c10d::Store {
  using Bytes = std::vector<std::uint8_t>;
  using Keys = std::vector<std::string>;

 public:
  explicit LogStore(std::string path)
      : path_(std::move(path)),
        file_(open(path_.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC,
                   0600)) {
    TORCH_CHECK(file_, "cannot open ", path_, ": ", std::strerror(errno));
  }

  c10::intrusive_ptr<c10d::Store> clone() override {
    return c10::make_intrusive<LogStore>(path_);
  }

  void set(const std::string& key, const Bytes& value) override {
    change('s', key, value);
  }
  Bytes compareSet(const std::string& key, const Bytes& expected,
                   const Bytes& value) override {
    return change('c', key, value, expected);
  }
  std::int64_t add(const std::string& key, std::int64_t amount) override {
    return number_in(change('a', key, bytes_of(std::to_string(amount))));
  }
  bool deleteKey(const std::string& key) override {
    return number_in(change('d', key, {})) != 0;
  }

  Bytes get(const std::string& key) override {
    wait({key});
    return contents_.get(key);
  }
  bool check(const Keys& keys) override {
    const std::scoped_lock lock(mutex_);
    replay("");
    return contents_.check(keys);
  }
  std::int64_t getNumKeys() override {
    check({});
    return contents_.getNumKeys();
  }
  void wait(const Keys& keys) override { wait(keys, timeout_); }
  void wait(const Keys& keys, const std::chrono::milliseconds& limit) override {
    const Interrupt none;
    for (Deadline deadline(limit, none); !check(keys);) {
      TORCH_CHECK_WITH(DistStoreError, !deadline.expired(), "waited ",
                       deadline.seconds(), " s for ", c10::Join(", ", keys));
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

 private:
  static Bytes bytes_of(const std::string& text) {
    return {text.begin(), text.end()};
  }
  static std::int64_t number_in(const Bytes& digits) {
    return std::stoll(std::string(digits.begin(), digits.end()));
  }

  Bytes change(char kind, const std::string& key, const Bytes& value,
               const Bytes& expected = {}) {
    const auto word = [](const auto& bytes) {
      return " x" + to_hex(std::string(bytes.begin(), bytes.end()));
    };
    std::random_device random;
    const std::string token = c10::str(random(), "-", random());
    const std::string record = c10::str("\n", kind, " ", token, word(key),
                                        word(value), word(expected), " .\n");
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK(
        write(file_.get(), record.data(), record.size()) == std::ssize(record),
        "cannot write to ", path_, ": ", std::strerror(errno));
    return replay(token);
  }

  /// Applies the new records, and returns the result of that with `token`.
  Bytes replay(const std::string& token) {
    std::string chunk(1 << 14, '\0');
    for (ssize_t count = 0;
         (count = pread(file_.get(), chunk.data(), chunk.size(), read_)) > 0;
         read_ += count) {
      unparsed_.append(chunk, 0, count);
    }
    const std::size_t whole = unparsed_.rfind('\n') + 1;
    std::istringstream lines(unparsed_.substr(0, whole));
    unparsed_.erase(0, whole);
    Bytes wanted;
    for (std::string line; std::getline(lines, line);) {
      if (line.ends_with(" .")) {
        Bytes result = apply(line);
        if (!token.empty() && line.compare(2, token.size(), token) == 0) {
          wanted = std::move(result);
        }
      }
    }
    return wanted;
  }

  Bytes apply(const std::string& line) {
    std::istringstream words(line);
    const auto next = [&] {
      std::string word;
      words >> word;
      return from_hex(word.substr(1)).value_or("");
    };
    char kind = 0;
    std::string token;
    words >> kind >> token;
    const std::string key = next();
    const Bytes value = bytes_of(next());
    switch (kind) {
      case 'c':
        return contents_.compareSet(key, bytes_of(next()), value);
      case 'a':
        return bytes_of(std::to_string(contents_.add(key, number_in(value))));
      case 'd':
        return bytes_of(contents_.deleteKey(key) ? "1" : "0");
      default:
        contents_.set(key, value);
        return {};
    }
  }

  const std::string path_;
  const Descriptor file_;
  std::mutex mutex_;
  off_t read_ = 0;
  std::string unparsed_;
  c10d::HashStore contents_;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> open_log_store(const std::string& path) {
  return c10::make_intrusive<LogStore>(path);
}

}  // namespace costep::detail
