#pragma once

// A simulated machine with two GPUs, for PyTorch's PrivateUse1 device.
//
// Work runs at once, on the host, but is checked as if it did not:
// - a device's addresses crash a host that reads them;
// - each stream has a vector clock, and two unordered accesses to the same
//   bytes, one of them a write, are a fault;
// - so is freeing memory that another stream may still use, unless the
//   allocator was told of that stream;
// - a copy to the host that does not block arrives only once a host has waited.

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace costep::sim {

inline constexpr int kDevices = 2;
inline constexpr int kStreams =
    32;  ///< of each device; the first is its default

/// How far each stream has come, as far as someone knows.
using Clock = std::array<std::uint64_t, kDevices * kStreams>;

/// Streams are numbered across the machine. This is the calling thread's.
int& stream_on(int device);

void* allocate(int device, std::size_t bytes);
void release(void* address);
void record_stream(const void* address, int stream);

/// Notes an access by `stream`, and returns where the host keeps the bytes.
void* touch(const void* address, std::size_t bytes, bool writes, int stream);

/// What an event records, and what waits for one.
Clock now_on(int stream);
void stream_waits(int stream, const Clock& clock);
void host_waits(const Clock& clock);

/// Calls `deliver` once a host has waited for what `stream` has now.
void defer(int stream, std::function<void()> deliver);

/// How often the calling thread has waited for work that no host had seen end.
int host_wait_count();

/// The faults since the last call.
std::vector<std::string> take_faults();

/// How many kernels of costep's own the calling thread has launched.
int launch_count();

/// Makes the update kernels skip their last span's last element.
inline bool kernels_are_broken = false;

}  // namespace costep::sim
