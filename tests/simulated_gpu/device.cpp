// Two devices whose memory is the host's. Every op runs on the CPU, through torch's fallback.
// Autograd gives each device a thread, memory can run out, and an error can stick, as on CUDA.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>
#include <vector>

namespace {

using at::IntArrayRef;
using at::Tensor;
using c10::Device;
using c10::Stream;
using std::optional;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
constexpr size_t kHeader = 64;  // Each block begins with its size, and stays aligned.

std::atomic<int64_t> bytes_in_use{0}, peak_bytes{0}, byte_limit{INT64_MAX}, reads_to_host{0};
std::atomic<bool> has_failed{false}, has_float64{true}, is_capturing{false}, is_on_side_stream{false};
thread_local c10::DeviceIndex current_index = 0;
thread_local int fallback_depth = 0;  // The fallback's own copies would be no reads on a real device.

std::mutex books;  // Guards the next three.
std::set<std::string> kernels;  // The ops that have run.
std::set<char*> side_blocks;  // The memory that was allocated on the side stream.
std::map<char*, std::vector<char>> withheld;  // What the side stream has yet to write there.

void raise_if_failed() {
  TORCH_CHECK(!has_failed, "CUDA error: device-side assert triggered");
}

void count_read_to_host() {
  TORCH_CHECK(!is_capturing, "CUDA error: operation not permitted when stream is capturing");
  reads_to_host++;
}

void check_dtype(optional<at::ScalarType> dtype) {
  TORCH_CHECK_TYPE(has_float64 || (dtype != at::kDouble && dtype != at::kComplexDouble),
                   "Cannot convert a tensor to float64, as the device doesn't support float64");
}

struct CountingAllocator : c10::DeviceAllocator {
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}
  c10::DataPtr allocate(size_t size) override {
    TORCH_CHECK_WITH(OutOfMemoryError, int64_t(size) <= byte_limit - bytes_in_use,
                     "Simulated GPU out of memory. Tried to allocate ", size, " bytes");
    auto* block = static_cast<char*>(aligned_alloc(kHeader, (size / kHeader + 2) * kHeader));
    *reinterpret_cast<int64_t*>(block) = size;
    peak_bytes = std::max(peak_bytes.load(), bytes_in_use += size);
    if (is_on_side_stream) {
      std::lock_guard lock(books);
      side_blocks.insert(block);
    }
    return {block + kHeader, block, &release, Device(kType, current_index)};
  }
  static void release(void* block) {
    bytes_in_use -= *static_cast<int64_t*>(block);
    {
      std::lock_guard lock(books);
      side_blocks.erase(static_cast<char*>(block));
      withheld.erase(static_cast<char*>(block));
    }
    free(block);
  }
  void copy_data(void* target, const void* source, size_t size) const override {
    memcpy(target, source, size);
  }
} allocator;

// Autograd sees one stream, on which all work is done by the time that an op returns.
struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return Device(kType, current_index); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    uncheckedSetDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return getStream(stream.device()); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void record(void**, const Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void destroyEvent(void*, const c10::DeviceIndex) const noexcept override {}
};

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
};

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  check_dtype(dtype);
  c10::OptionalDeviceGuard guard(device);
  return Tensor(at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format));
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<Device> device, optional<bool>) {
  check_dtype(dtype);
  c10::OptionalDeviceGuard guard(device);
  return Tensor(at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype)));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) {
    Tensor fresh = empty(sizes, tensor.scalar_type(), {}, tensor.device(), {}, {});
    auto* impl = tensor.unsafeGetTensorImpl();
    impl->set_storage_keep_dtype(fresh.storage());
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(0);
  }
  return tensor;
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.options().device(at::kCPU));
}

Tensor copy(const Tensor& source, const Tensor& target, bool) {
  raise_if_failed();
  if (target.is_cpu() && !fallback_depth) count_read_to_host();
  if (target.numel()) on_host(target).copy_(on_host(source));
  return target;
}

Tensor resize_and_copy(const Tensor& source, const Tensor& target) {
  return copy(source, resize(target, source.sizes(), {}), false);
}

at::Scalar item(const Tensor& tensor) {
  raise_if_failed();
  count_read_to_host();
  return on_host(tensor).item();
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  raise_if_failed();
  {
    std::lock_guard lock(books);
    kernels.insert(c10::toString(op.operator_name()));
  }
  struct Scope {
    Scope() { fallback_depth++; }
    ~Scope() { fallback_depth--; }
  } scope;
  at::native::cpu_fallback(op, stack);
}

const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace

REGISTER_ALLOCATOR(kType, &allocator);
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("_copy_from", copy);
  library.impl("_copy_from_and_resize", resize_and_copy);
  library.impl("_local_scalar_dense", item);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

extern "C" {
int64_t get_bytes_in_use() { return bytes_in_use; }
int64_t take_peak_bytes() { return peak_bytes.exchange(bytes_in_use); }
int64_t take_reads_to_host() { return reads_to_host.exchange(0); }
void set_byte_limit(int64_t limit) { byte_limit = limit; }
void set_failed(int64_t failed) { has_failed = failed; }
void set_float64(int64_t has) { has_float64 = has; }
void set_capturing(int64_t capturing) { is_capturing = capturing; }

const char* take_kernels() {
  static std::string names;
  std::lock_guard lock(books);
  names.clear();
  for (const auto& name : std::exchange(kernels, {})) names += name + " ";
  return names.c_str();
}

// The side stream is as slow as it may be: until somebody waits for it, what it made reads as NaN.
void wait_for_side_stream() {
  std::lock_guard lock(books);
  for (auto& [block, bytes] : std::exchange(withheld, {})) memcpy(block + kHeader, bytes.data(), bytes.size());
}
void enter_side_stream() {
  wait_for_side_stream();
  is_on_side_stream = true;
}
void leave_side_stream() {
  is_on_side_stream = false;
  std::lock_guard lock(books);
  for (char* block : std::exchange(side_blocks, {})) {
    size_t size = *reinterpret_cast<int64_t*>(block);
    withheld[block].assign(block + kHeader, block + kHeader + size);
    memset(block + kHeader, 0xff, size);
  }
}
}
