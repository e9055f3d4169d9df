// A stand-in for libcuda.so.1, for tests alone. It is stricter than the real one: queued work runs only when
// something waits for it, every call needs the right context, and each misuse aborts.
//
// MOCK_CUDA_DEVICES, MOCK_CUDA_MEMORY, MOCK_CUDA_SHARED, MOCK_CUDA_MULTIPROCESSORS, MOCK_CUDA_VERSION and
// MOCK_CUDA_MAJOR change what it reports.
// MOCK_CUDA_PINNED limits one pinned allocation, and MOCK_CUDA_REGISTER=0 makes it unable to register host memory.
// With MOCK_CUDA_UNIFIED=1 work runs at once and all memory is device 0's, so a CPU's arrays can stand in for a GPU's.
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "kernels.h"
#include "tensor_map.h"

namespace {

enum Status { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NO_BINARY_FOR_GPU = 209, NOT_FOUND = 500, NOT_SUPPORTED = 801 };

long setting(const char* name, long usual) {
    const char* text = std::getenv(name);
    return text ? std::atol(text) : usual;
}

void require(bool holds, const char* message) {
    if (!holds) simt::fail(message);
}

struct Queue {
    std::deque<std::function<void()>> work;
    size_t done = 0;

    size_t end() const { return done + work.size(); }

    void run_to(size_t position) {
        while (done < position) {
            const auto next = std::move(work.front());
            work.pop_front();
            done++;
            next();
        }
    }
};

struct Context {
    int retained = 0;
    size_t used = 0;
    std::shared_ptr<Queue> default_queue = std::make_shared<Queue>();
};

// A stream or, with a position, an event.
struct Place {
    Context* context;
    std::shared_ptr<Queue> queue;
    size_t position = 0;
};

struct Allocation {
    Context* context;
    size_t len;
};

std::recursive_mutex lock;
Context contexts[8];
thread_local std::vector<Context*> current;
std::set<Place*> streams;
std::map<uint64_t, Allocation> device_memory, pinned_memory;
std::map<Binder*, unsigned> allowed_shared;
Place *newest_stream, *captured_stream;
thread_local int capture_mode;
std::multimap<std::string*, Binder*> module_functions;
std::map<Binder*, long> queued_launches;
long objects;  // streams, events, modules and registrations

Context& context() {
    require(!current.empty() && current.back()->retained > 0, "no context is current");
    return *current.back();
}

std::shared_ptr<Queue> queue_of(Place* stream) {
    if (!stream) return context().default_queue;
    require(streams.count(stream) && stream->context == &context(), "the stream is not of the current context");
    return stream->queue;
}

// As while another thread captures a graph in the global mode: only a relaxed thread may allocate, free or wait.
void spare_capture(Place* waited_for = nullptr) {
    require(!captured_stream || (capture_mode == 2 && waited_for != captured_stream), "a capture is invalidated");
}

// Modules that were loaded twice share their functions here, so a function is checked with the last of them.
void require_unused(std::string* module) {
    std::set<Binder*> functions;
    for (const auto& [owner, function] : module_functions) if (owner == module) functions.insert(function);
    module_functions.erase(module);
    for (const auto& [owner, function] : module_functions) functions.erase(function);
    for (Binder* function : functions) require(queued_launches[function] == 0, "a module is unloaded under a queued kernel");
}

Status pin(void* memory, size_t len) {
    spare_capture();
    if (len > size_t(setting("MOCK_CUDA_PINNED", 1L << 40))) return OUT_OF_MEMORY;
    pinned_memory[uint64_t(memory)] = {&context(), len};
    objects++;
    return OK;
}

const Allocation* containing(const std::map<uint64_t, Allocation>& memory, uint64_t address, size_t len) {
    auto after = memory.upper_bound(address);
    if (after == memory.begin()) return nullptr;
    const auto& [start, allocation] = *--after;
    return address + len <= start + allocation.len ? &allocation : nullptr;
}

bool is_unified() { return setting("MOCK_CUDA_UNIFIED", 0); }

// Ends each call. With unified memory, it runs whatever the call has queued.
struct CallEnd {
    ~CallEnd() {
        if (!is_unified()) return;
        for (Place* stream : streams) stream->queue->run_to(stream->queue->end());
        contexts[0].default_queue->run_to(contexts[0].default_queue->end());
    }
};

Status copy(void* to, const void* from, size_t len, uint64_t device, const void* host, Place* stream) {
    const auto queue = queue_of(stream);
    if (len == 0) return OK;
    const Allocation* allocation = containing(device_memory, device, len);
    require(is_unified() || (allocation && allocation->context == &context()), "a copy leaves its device's memory");
    queue->work.push_back([=] { std::memcpy(to, from, len); });
    if (!containing(pinned_memory, uint64_t(host), len)) queue->run_to(queue->end());
    return OK;
}

int most_shared() { return setting("MOCK_CUDA_SHARED", 227 << 10); }
size_t capacity() { return setting("MOCK_CUDA_MEMORY", 1L << 34); }
int major() { return setting("MOCK_CUDA_MAJOR", 7); }
int multiprocessors() { return setting("MOCK_CUDA_MULTIPROCESSORS", 2); }

struct LaunchConfig {
    struct Attribute {
        int id;
        alignas(8) unsigned value[16];
    };

    unsigned grid[3], block[3], shared;
    Place* stream;
    const Attribute* attributes;
    unsigned attribute_count;

    unsigned cluster() const {
        for (unsigned i = 0; i < attribute_count; i++) if (attributes[i].id == 4) return attributes[i].value[0];
        return 1;
    }
};

Status launch(Binder* function, simt::Launch shape, unsigned shared, Place* stream, void** arguments) {
    if (shared > max(48u << 10, allowed_shared[function]) || shape.cluster > simt::MAX_CLUSTER) return INVALID_VALUE;
    queued_launches[function]++;
    queue_of(stream)->work.push_back([=, call = (*function)(arguments)]() mutable {
        queued_launches[function]--;
        std::vector<std::vector<unsigned char>> memory(shape.cluster, std::vector<unsigned char>(shared, 0xcd));
        for (unsigned rank = 0; rank < shape.cluster; rank++) shape.shared[rank] = memory[rank].data();
        simt::run(shape, call);
    });
    return OK;
}

}  // namespace

#define API(name, parameters, ...)               \
    extern "C" int name parameters {             \
        const std::lock_guard guard(lock);       \
        const CallEnd end_of_call;               \
        __VA_ARGS__;                             \
        return OK;                               \
    }

API(cuInit, (unsigned), if (setting("MOCK_CUDA_DEVICES", 2) == 0) return NO_DEVICE)
API(cuDriverGetVersion, (int* version), *version = setting("MOCK_CUDA_VERSION", 12000))
API(cuGetErrorName, (int code, const char** name), *name = code == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_MOCK")
API(cuGetErrorString, (int, const char** text), *text = "a mock failure")
API(cuDeviceGetCount, (int* count), *count = setting("MOCK_CUDA_DEVICES", 2))
API(cuDeviceGet, (int* device, int ordinal), *device = ordinal)
API(cuDeviceGetName, (char* name, int len, int), std::strncpy(name, "Mock GPU", len))
API(cuDeviceGetAttribute, (int* value, int which, int), {
    *value = which == 75 ? major() : which == 16 ? multiprocessors() : which == 97 ? most_shared() : 0;
})
API(cuDeviceTotalMem_v2, (size_t* bytes, int), *bytes = capacity())
API(cuDevicePrimaryCtxRetain, (Context** out, int device), *out = &contexts[device]; (*out)->retained++)
#ifndef OLD_DRIVER
API(cuDevicePrimaryCtxRelease_v2, (int device), require(contexts[device].retained-- > 0, "a context is released too often"))
#endif
API(cuCtxGetCurrent, (Context** out), *out = current.empty() ? nullptr : current.back())
API(cuCtxPushCurrent_v2, (Context* pushed), current.push_back(pushed))
API(cuCtxPopCurrent_v2, (Context** popped), *popped = &context(); current.pop_back())
API(cuMemGetInfo_v2, (size_t* free, size_t* total), *total = capacity(); *free = *total - context().used)

API(cuThreadExchangeStreamCaptureMode, (int* mode), std::swap(*mode, capture_mode))
API(cuStreamIsCapturing, (Place* stream, int* status), queue_of(stream); *status = stream && stream == captured_stream)

API(cuMemAlloc_v2, (uint64_t* address, size_t len), {
    spare_capture();
    void* memory;
    if (len == 0) return INVALID_VALUE;
    if (len > capacity() - context().used || posix_memalign(&memory, 256, len) != 0) return OUT_OF_MEMORY;
    std::memset(memory, 0xcd, len);
    context().used += len;
    *address = uint64_t(memory);
    device_memory[*address] = {&context(), len};
})

API(cuMemFree_v2, (uint64_t address), {
    require(device_memory.count(address) && device_memory[address].context == &context(), "an invalid free");
    spare_capture();
    context().used -= device_memory[address].len;
    device_memory.erase(address);
    std::free(reinterpret_cast<void*>(address));
})

API(cuPointerGetAttribute, (int* ordinal, int, uint64_t address), {
    const Allocation* allocation = containing(device_memory, address, 1);
    if (!allocation && !is_unified()) return INVALID_VALUE;
    *ordinal = allocation ? allocation->context - contexts : 0;
})

API(cuMemHostRegister_v2, (void* memory, size_t len, unsigned), return setting("MOCK_CUDA_REGISTER", 1) ? pin(memory, len) : NOT_SUPPORTED)
API(cuMemHostUnregister, (void* memory), context(); spare_capture(); require(pinned_memory.erase(uint64_t(memory)), "not registered"); objects--)
API(cuMemHostAlloc, (void** memory, size_t len, unsigned), {
    *memory = std::malloc(len);
    if (!*memory || pin(*memory, len) != OK) return std::free(*memory), OUT_OF_MEMORY;
    std::memset(*memory, 0xcd, len);
})
API(cuMemFreeHost, (void* memory), cuMemHostUnregister(memory); std::free(memory))
API(cuMemHostGetDevicePointer_v2, (uint64_t* address, void* memory, unsigned), context(); *address = uint64_t(memory))
API(cuMemcpyHtoDAsync_v2, (uint64_t to, const void* from, size_t len, Place* stream), return copy((void*)to, from, len, to, from, stream))
API(cuMemcpyDtoHAsync_v2, (void* to, uint64_t from, size_t len, Place* stream), return copy(to, (void*)from, len, from, to, stream))
API(cuMemcpyDtoDAsync_v2, (void* to, void* from, size_t len, Place* stream), {
    queue_of(stream)->work.push_back([=] { if (len > 0) std::memcpy(to, from, len); });
})
API(cuMemsetD8Async, (void* to, unsigned char byte, size_t len, Place* stream), {
    queue_of(stream)->work.push_back([=] { if (len > 0) std::memset(to, byte, len); });
})

API(cuStreamCreate, (Place** stream, unsigned), streams.insert(newest_stream = *stream = new Place{&context(), std::make_shared<Queue>()}); objects++)
API(cuStreamSynchronize, (Place* stream), spare_capture(stream); queue_of(stream)->run_to(queue_of(stream)->end()))
API(cuStreamDestroy_v2, (Place* stream), cuStreamSynchronize(stream); streams.erase(stream); delete stream; objects--)
API(cuStreamWaitEvent, (Place* stream, Place* event, unsigned), {
    queue_of(stream)->work.push_back([mark = *event] { mark.queue->run_to(mark.position); });
})

API(cuEventCreate, (Place** event, unsigned), *event = new Place{&context(), nullptr}; objects++)
API(cuEventDestroy_v2, (Place* event), context(); delete event; objects--)
API(cuEventRecord, (Place* event, Place* stream), event->queue = queue_of(stream); event->position = event->queue->end())
API(cuEventSynchronize, (Place* event), spare_capture(); require(!captured_stream || event->queue != captured_stream->queue, "a captured event is waited for"); event->queue->run_to(event->position))
API(cuEventElapsedTime, (float* milliseconds, Place*, Place*), *milliseconds = 1)

API(cuModuleLoadData, (std::string** module, const char* ptx), {
    context();
    // A fatbin starts with this number, and the mock is none of the GPUs that one has code for.
    if (std::memcmp(ptx, "\x50\xed\x55\xba", 4) == 0) return NO_BINARY_FOR_GPU;
    const char* target = std::strstr(ptx, ".target sm_");
    require(!target || target[11] - '0' <= major(), "the PTX is for a later GPU");
    *module = new std::string(ptx);
    objects++;
})
API(cuModuleUnload, (std::string* module), require_unused(module); delete module; objects--)
API(cuModuleGetFunction, (Binder** function, std::string* module, const char* name), {
    if (module->find(std::string(".entry ") + name + "(") == std::string::npos || !kernels().count(name)) return NOT_FOUND;
    *function = &kernels()[name];
    module_functions.emplace(module, *function);
})

API(cuFuncSetAttribute, (Binder* function, int, int bytes), if (bytes > most_shared()) return INVALID_VALUE; allowed_shared[function] = bytes)
API(cuLaunchKernel, (Binder* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned shared, Place* stream, void** arguments, void**), {
    return launch(function, {blocks, threads, 1}, shared, stream, arguments);
})

API(cuLaunchKernelEx, (const LaunchConfig* config, Binder* function, void** arguments, void**), {
    if (config->attribute_count > 0 && major() < 9) return NOT_SUPPORTED;
    return launch(function, {config->grid[0], config->block[0], config->cluster()}, config->shared, config->stream, arguments);
})

API(cuOccupancyMaxActiveClusters, (int* clusters, Binder*, const LaunchConfig* config), {
    *clusters = multiprocessors() * ((most_shared() + 1024) / (config->shared + 1024)) / config->cluster();
})

API(cuTensorMapEncodeTiled, (BoxedMatrix* map, int, unsigned rank, unsigned char* address, const uint64_t* extents, const uint64_t* strides, const unsigned* box, const unsigned*, int, int swizzle, int, int), {
    if (rank != 2 || swizzle != 3 || box[0] != 64 || box[1] > 256) return INVALID_VALUE;
    if (uint64_t(map) % 64 || uint64_t(address) % 16 || strides[0] % 16 || !extents[0] || !extents[1]) return INVALID_VALUE;
    *map = {address, extents[0], extents[1], strides[0], box[1]};
})

// What tests may ask of the mock itself.
API(mock_live_objects, (), return objects + device_memory.size())
API(mock_retained_contexts, (), {
    int mask = 0;
    for (int device = 0; device < 8; device++) mask |= (contexts[device].retained > 0) << device;
    return mask;
})
API(mock_context_depth, (), return current.size())
API(mock_capture_mode, (), return capture_mode)
API(mock_capture_newest_stream, (), captured_stream = newest_stream)
API(mock_end_capture, (), captured_stream = nullptr)
