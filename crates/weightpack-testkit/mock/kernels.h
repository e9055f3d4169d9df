// The table of kernels that the mock driver can launch.
#pragma once

#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "half.h"
#include "simt.h"

// Copies a launch's arguments, and returns the call to make in each thread.
using Binder = std::function<std::function<void()>(void** arguments)>;

inline std::map<std::string, Binder>& kernels() {
    static std::map<std::string, Binder> table;
    return table;
}

template <class... Parameter, size_t... I>
std::function<void()> bind_arguments(void (*kernel)(Parameter...), void** arguments, std::index_sequence<I...>) {
    const std::tuple<Parameter...> values{*static_cast<Parameter*>(arguments[I])...};
    return [=] { std::apply(kernel, values); };
}

template <class... Parameter>
bool add_kernel(const char* name, void (*kernel)(Parameter...)) {
    kernels()[name] = [=](void** arguments) {
        return bind_arguments(kernel, arguments, std::index_sequence_for<Parameter...>());
    };
    return true;
}

#define KERNEL(name) static const bool added_##name = add_kernel(#name, name);
