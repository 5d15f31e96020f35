// The only file that knows XLA: it checks a call's buffers, and spreads its rows over the threads.
#include <algorithm>
#include <atomic>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "block.h"
#include "call.h"
#include "xla/ffi/api/ffi.h"

namespace jaxdecode {
namespace {

namespace ffi = xla::ffi;

// Waking a thread takes about as long as reading this many logits.
constexpr int64_t kLogitsPerThread = 1 << 18;
// In the same unit: what a row of logits costs besides reading it, and a row of an automaton.
constexpr int64_t kRowOverhead = 1 << 13, kStateOverhead = 1 << 8;
constexpr int64_t kShortRowOverhead = 1 << 4;  // For each of its logits.
// A thread takes about this much work at a time, since two that take turns at a counter are slow.
constexpr int64_t kLogitsPerTurn = 1 << 16;

void Require(bool holds, std::string_view name, std::string_view problem) {
  if (!holds) throw std::invalid_argument(std::string(name) + " " + std::string(problem));
}

template <typename T>
T Unwrap(ffi::ErrorOr<T> value) {
  if (!value.has_value()) throw std::invalid_argument(value.error().message());
  return *value;
}

class XlaCall final : public Call {
 public:
  // The attributes "operands" and "results" name the buffers, with a space after each name. The
  // others are flags.
  XlaCall(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
      : attributes_(attributes), unread_(operands.size() + results.size() + attributes.size() - 2) {
    buffers_.reserve(operands.size() + results.size());
    Name(false, [&](size_t i) { return Unwrap(operands.get<ffi::AnyBuffer>(i)); });
    Name(true, [&](size_t i) { return *Unwrap(results.get<ffi::AnyBuffer>(i)); });
    Require(!buffers_.empty() && first().dimensions().size() && rows() > 0, "the first operand",
            "must have a row");
  }

  int64_t rows() const { return first().dimensions().front(); }
  int64_t cost() const { return first().element_count() + rows() * row_overhead_; }

  // How many rows a thread takes at a time. Rows that may go in blocks make whole ones.
  int64_t turn() const {
    const int64_t count = std::max<int64_t>(kLogitsPerTurn / (cost() / rows()), 1);
    return is_short_ ? CeilDiv(count, kBlockRows) * kBlockRows : count;
  }

  void RequireAllRead() const {
    Require(unread_ == 0, "the call", "has an argument that this build lacks. Reinstall jaxdecode");
  }

  LogitsBatch logits(std::string_view name) override {
    const ffi::AnyBuffer* buffer = Take(name, false);
    Require(buffer, name, "is missing");
    const auto dimensions = buffer->dimensions();
    const ffi::DataType type = buffer->element_type();
    Require(type == ffi::F32 || type == ffi::BF16 || type == ffi::F16, name, "must be floats");
    Require(dimensions.size() >= 2 && dimensions.size() <= 3 && dimensions[0] == rows() &&
                buffer->element_count() > 0 && dimensions.back() <= 1 << 30,
            name, "has the wrong shape");
    const int32_t size = dimensions.back();
    row_overhead_ = size <= kShortRow ? size * kShortRowOverhead : kRowOverhead;
    is_short_ = dimensions.size() == 2 && size <= kLongestInBlock;
    const Dtype narrow = type == ffi::BF16 ? Dtype::kBfloat16 : Dtype::kFloat16;
    return {static_cast<const std::byte*>(buffer->untyped_data()),
            type == ffi::F32 ? Dtype::kFloat32 : narrow, size, rows(),
            dimensions.size() == 3 ? dimensions[1] : 1};
  }

  bool Flag(std::string_view name) override {
    if (!attributes_.contains(name)) return false;
    --unread_;
    return Unwrap(attributes_.get<bool>(name));
  }

 private:
  struct Named {
    std::string_view name;
    bool is_result;
    ffi::AnyBuffer buffer;
  };

  const ffi::AnyBuffer& first() const { return buffers_.front().buffer; }

  template <typename Buffer>
  void Name(bool is_result, Buffer buffer) {
    auto names = Unwrap(attributes_.get<std::string_view>(is_result ? "results" : "operands"));
    for (size_t i = 0, end; (end = names.find(' ')) != names.npos; ++i) {
      buffers_.push_back({names.substr(0, end), is_result, buffer(i)});
      names.remove_prefix(end + 1);
    }
  }

  // Counts it as read. It is null if the call has none.
  const ffi::AnyBuffer* Take(std::string_view name, bool is_result) {
    const auto named = std::find_if(buffers_.begin(), buffers_.end(), [&](const Named& other) {
      return other.name == name && other.is_result == is_result;
    });
    if (named == buffers_.end()) return nullptr;
    --unread_;
    return &named->buffer;
  }

  Rows<std::byte> Find(std::string_view name, bool is_result, size_t bytes, bool is_integer,
                       int64_t width) override {
    const ffi::AnyBuffer* taken = Take(name, is_result);
    if (!taken) return {};
    const ffi::AnyBuffer& buffer = *taken;
    const ffi::DataType type = buffer.element_type();
    Require(is_integer ? type == ffi::S32 || type == ffi::U32
                       : type == (bytes == 1 ? first().element_type() : ffi::F32),
            name, "has the wrong dtype");
    const int64_t own_rows = buffer.dimensions().size() ? buffer.dimensions().front() : 0;
    Require(own_rows == rows() || (own_rows == 1 && !is_result), name,
            "has the wrong number of rows");
    const int64_t actual = buffer.size_bytes() / bytes / own_rows;
    Require(width == kAnyWidth || width == actual, name, "has the wrong width");
    return {static_cast<std::byte*>(buffer.untyped_data()), actual, own_rows == 1};
  }

  ffi::Dictionary attributes_;
  size_t unread_;
  int64_t row_overhead_ = kStateOverhead;
  bool is_short_ = false;
  std::vector<Named> buffers_;
};

ffi::Error ToError(const std::exception& exception) {
  const bool no_memory = dynamic_cast<const std::bad_alloc*>(&exception);
  return {no_memory ? ffi::ErrorCode::kResourceExhausted : ffi::ErrorCode::kInvalidArgument,
          std::string("jaxdecode: ") + exception.what()};
}

// Threads take rows until none is left. The call ends with its last row, so it does not wait for a
// thread that wakes too late to get one.
class Job {
 public:
  Job(RowWork work, int64_t rows, int64_t turn, ffi::Promise promise)
      : work_(std::move(work)), rows_(rows), turn_(turn), done_(std::move(promise), rows) {}

  void Run() noexcept {
    int64_t finished = 0;
    ffi::Error error;
    for (int64_t first; (first = next_.fetch_add(turn_, std::memory_order_relaxed)) < rows_;) {
      const int64_t end = std::min(first + turn_, rows_);
      finished += end - first;
      try {
        work_(first, end);
      } catch (const std::exception& exception) {
        error = ToError(exception);
      }
    }
    if (finished) done_.CountDown(finished, error);
  }

 private:
  const RowWork work_;
  const int64_t rows_, turn_;
  ffi::CountDownPromise done_;
  std::atomic<int64_t> next_ = 0;
};

// It returns a future, since waiting for the pool from one of its own threads can deadlock.
template <RowWork (*kOp)(Call&)>
ffi::Future Handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  ffi::Promise promise;
  ffi::Future future(promise);
  std::shared_ptr<Job> job;
  try {
    XlaCall call(operands, results, attributes);
    RowWork work = kOp(call);
    call.RequireAllRead();
    job = std::make_shared<Job>(std::move(work), call.rows(), call.turn(), promise);
    const int64_t threads =
        std::min({pool.num_threads(), call.rows(), call.cost() / kLogitsPerThread});
    for (int64_t i = 1; i < threads; ++i) pool.Schedule([job] { job->Run(); });
  } catch (const std::exception& exception) {
    if (!job) promise.SetError(ToError(exception));  // Otherwise fewer threads do the rows.
  }
  if (job) job->Run();
  return future;
}

auto Binding() {
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace

#pragma GCC visibility push(default)
// The version of XLA's interface in the headers that this was compiled with.
extern "C" int jaxdecode_ffi_major() { return XLA_FFI_API_MAJOR; }
extern "C" int jaxdecode_ffi_minor() { return XLA_FFI_API_MINOR; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdecode_next_token, Handle<NextToken>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdecode_top_k, Handle<TopK>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdecode_beam_top_k, Handle<BeamTopK>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdecode_min_p_filter, Handle<MinPFilter>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdecode_are_probabilities, Handle<AreProbabilities>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdecode_draw_residual, Handle<DrawResidual>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdecode_follow, Handle<Follow>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxdecode_allowed, Handle<Allowed>, Binding());
#pragma GCC visibility pop

}  // namespace jaxdecode
